-- Extends leases, and restores those that Redis has forgotten.
--   KEYS  epoch; record and line of each lock of each lease
--   a     leases: token, limits, ttl, beat, max_hold; from the holder itself also epoch (in which
--         it was last renewed), age, grace and seat (what to restore)
--   reply the epoch, and the tokens that are lost
--include records lines

-- A failover can bring back the seat of an earlier holder. A live one restores its own.
local function make_room(lock, limit)
  if has_room(lock, limit) then return true end
  for token, seat in pairs(all_seats(lock)) do
    if seat and seat.epoch ~= born then put(lock, token, false) end
  end
  return has_room(lock, limit)
end

local function restored(lease, lock, i)
  -- After the grace period, another holder may have come and gone.
  if not lease.seat or lease.epoch == born or now >= born + lease.grace then return end
  if not make_room(lock, lease.limits[i]) then return end
  local since = now - lease.age
  local seat = {limit = lease.limits[i], since = since, cap = lease.max_hold and since + lease.max_hold}
  for name, value in pairs(lease.seat) do seat[name] = value end
  if i == 1 and seat.call then -- who follows it, and whether it has copies, was forgotten too
    lock.state.run, seat.shared, seat.copied = lease.token, true, true
  end
  return seat
end

local function renew(lease, locks)
  for i, lock in ipairs(locks) do
    local seat = seat_of(lock, lease.token)
    if not (seat and seat.fence) then seat = restored(lease, lock, i) end
    if not seat then return false end
    seat.epoch, seat.beat, seat.doubt = born, now, now + lease.beat
    seat.ends = math.min(now + lease.ttl, seat.cap or math.huge)
    put(lock, lease.token, seat)
  end
  return true
end

write_even_if_full()
local lost, first = {}, 2
for _, lease in ipairs(a.leases) do
  if not renew(lease, open_locks(first, #lease.limits)) then lost[#lost + 1] = lease.token end
  first = first + 2 * #lease.limits
end
save_all()
return cjson.encode({epoch = born, lost = lost})
