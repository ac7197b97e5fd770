-- A waiter's heartbeat: keeps its tickets and reservations alive, and moves stalled lines on.
--   KEYS   record and line of each lock that it waits for or has a reservation at
--   args   waiter; ticket_ttl, or 0 to give up all; awaited: for each lock, whether it has a ticket there;
--          unwanted: tokens whose reservations to give up
--   reply  its reservations as [lock, token, whether it is only kept, so that its ticket need not ask],
--          and the locks at which no ticket of its counts
--include records lines

write_even_if_full()
local reserved, absent = {}, {}
for i, lock in ipairs(open_locks(#args.awaited)) do
  local waiters = lock.state.waiters
  if waiters and waiters[args.waiter] then
    waiters[args.waiter] = now + args.ticket_ttl
    if args.awaited[i] then mind_the_gap(lock) end
  else
    absent[#absent + 1] = i
  end
  move_line(lock)
  local count = 0
  for token, permit in pairs(all_permits(lock)) do
    if permit and permit.waiter == args.waiter then
      permit.ends = now + args.ticket_ttl
      if args.ticket_ttl == 0 or args.unwanted[token] then
        permit = false
      else
        reserved[#reserved + 1] = {i, token, permit.kept ~= nil and not permit.in_the_way}
      end
      put(lock, token, permit)
    end
    if permit and not (permit.fence or permit.kept) then count = count + 1 end
  end
  lock.state.reserved = added(count, 0) -- Format 1 does not oblige a script to keep this count.
end
save_all()
return cjson.encode({epoch = born, reserved = reserved, absent = absent})
