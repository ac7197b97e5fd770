-- Extends leases, and restores those that Redis has forgotten.
--   KEYS   record and line of each lock of each lease
--   args   memory; leases: each with its holder. The holder itself, unlike its parent, adds what to
--          `restore`: fence, age, the epoch in which it was last renewed, and for a message its `run`
--   reply  the epoch, and the tokens that are lost
--include records lines

-- A failover can bring back the seat of an earlier holder. A live one restores its own.
local function make_room(lock, limit)
  if has_room(lock, limit) then return true end
  local pause = seat_of(lock, PAUSE) -- It stays, and lets a running holder finish.
  for token, seat in pairs(all_seats(lock)) do
    if seat and seat.epoch ~= born then put(lock, token, false) end
  end
  local found = has_room(lock, limit)
  put(lock, PAUSE, pause)
  return found
end

local function restored(lease, lock, i)
  local who, restore = lease.holder, lease.restore
  -- Once the grace period is over, another holder may have come and gone.
  if not restore or restore.epoch == born or now >= born + restore.within then return end
  if not make_room(lock, who.limits[i]) then return end
  local since = now - restore.age
  local seat = {limit = who.limits[i], since = since, cap = who.max_hold and since + who.max_hold,
    fence = restore.fence, worker = who.worker, pid = who.pid, task = who.task, id = who.id}
  if i == 1 and restore.run then -- Who follows it, and whether it has copies, was forgotten too.
    for name, value in pairs(restore.run) do seat[name] = value end
    lock.state.run, seat.shared, seat.copied = who.token, true, true
    -- In doubt, a call has joined it.
    lock.state.started = {call = seat.call, gen = seat.gen, id = who.id, worker = who.worker, tries = 1,
      merged = seat.gen and 1}
  end
  return seat
end

local function renew(lease, locks)
  local who = lease.holder
  for i, lock in ipairs(locks) do
    local seat = seat_of(lock, who.token)
    if not (seat and seat.fence) then seat = restored(lease, lock, i) end
    if not seat then return false end
    seat.epoch, seat.beat, seat.doubt = born, now, now + who.beat
    seat.ends = math.min(now + who.ttl, seat.cap or math.huge)
    if seat.workflow then seat.ends, seat.doubt = seat.cap, seat.cap end
    put(lock, who.token, seat)
    local started = lock.state.run == who.token and lock.state.started
    if started then started.ends, started.merged = seat.ends + args.memory, seat.merged or started.merged end
  end
  return true
end

write_even_if_full()
local lost = {}
for _, lease in ipairs(args.leases) do
  if not renew(lease, open_locks(#lease.holder.limits)) then lost[#lost + 1] = lease.holder.token end
end
save_all()
return cjson.encode({epoch = born, lost = lost})
