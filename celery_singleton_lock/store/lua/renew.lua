-- Extends leases, and restores those that Redis has forgotten.
--   KEYS   record and line of each lock of each lease
--   args   memory; leases: each with its holder. The holder itself, unlike its parent, adds what to
--          `restore`: fence, age, the epoch in which it was last renewed, and for a message its `run`
--   reply  the epoch, and the tokens that are lost
--include records lines

-- A failover can bring back the permit of an earlier holder. A live one restores its own.
local function make_room(lock, limit)
  if has_room(lock, limit) then return true end
  local pause = permit_of(lock, PAUSE) -- It stays, and lets a running holder finish.
  for token, permit in pairs(all_permits(lock)) do
    if permit and permit.epoch ~= born then put(lock, token, false) end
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
  local permit = {limit = who.limits[i], since = since, cap = who.max_hold and since + who.max_hold,
    fence = restore.fence, worker = who.worker, pid = who.pid, task = who.task, id = who.id}
  if i == 1 and restore.run then -- Who follows it, and whether it has copies, was forgotten too.
    for name, value in pairs(restore.run) do permit[name] = value end
    lock.state.run, permit.shared, permit.copied = who.token, true, true
    -- In doubt, a call has joined it.
    lock.state.started = {call = permit.call, gen = permit.gen, id = who.id, worker = who.worker, tries = 1,
      merged = permit.gen and 1}
  end
  return permit
end

local function renew(lease, locks)
  local who = lease.holder
  for i, lock in ipairs(locks) do
    local permit = permit_of(lock, who.token)
    if not (permit and permit.fence) then permit = restored(lease, lock, i) end
    if not permit then return false end
    permit.epoch, permit.beat, permit.doubt = born, now, now + who.beat
    permit.ends = math.min(now + who.ttl, permit.cap or math.huge)
    if permit.workflow then permit.ends, permit.doubt = permit.cap, permit.cap end
    put(lock, who.token, permit)
    local started = lock.state.run == who.token and lock.state.started
    if started then started.ends, started.merged = permit.ends + args.memory, permit.merged or started.merged end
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
