-- A waiter's heartbeat: keeps its tickets and reservations alive, and moves stalled lines on.
--   KEYS  epoch; record and line of each lock that it waits for or has a reservation at
--   a     waiter; patience, or 0 to give up all; unwanted: tokens whose reservations to give up
--   reply its reservations as [lock, token], and the locks at which it has no ticket
--include records lines

write_even_if_full()
local reserved, absent = {}, {}
for i, lock in ipairs(open_locks(2, (#KEYS - 1) / 2)) do
  local waiters = lock.state.waiters
  if waiters and waiters[a.waiter] then
    waiters[a.waiter] = now + a.patience
  else
    absent[#absent + 1] = i
  end
  call_next(lock)
  for token, seat in pairs(all_seats(lock)) do
    if seat and seat.waiter == a.waiter then
      seat.ends = now + a.patience
      if a.patience == 0 or a.unwanted[token] then seat = false else reserved[#reserved + 1] = {i, token} end
      put(lock, token, seat)
    end
  end
end
save_all()
return cjson.encode({epoch = born, reserved = reserved, absent = absent})
