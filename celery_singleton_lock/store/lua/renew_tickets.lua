-- A waiter's heartbeat: keeps its tickets and its reserved permits alive. Each process that waits runs this about
-- once a second. It also advances the lines, which is how a dead holder's lock passes on, as that holder releases
-- nothing. The reply lists the waiter's reserved permits, in case their wake-ups were lost.
--   KEYS   the record and line of each lock at which the waiter has a ticket or may have a reserved permit
--   args   waiter; ticket_ttl: for how long to keep them, or 0 to give them all up;
--          awaited: for each lock, whether the waiter has a ticket there, for which placeholders may time out. A worker
--          says no for all while it is not fetching messages, as a placeholder's message could not have arrived;
--          unwanted: the set of tokens that no longer wait, whose reserved permits are to be freed
--   reply  epoch: the epoch's start time;
--          reserved: for each permit, its lock's position, its token, and whether it is only kept (see below);
--          absent: the positions of the locks at which the waiter has no valid ticket. Those of its holders that
--          wait there then ask again, which puts them back in line
--include records lines

write_even_if_full()
local reserved, absent = {}, {}
for i, lock in ipairs(open_next_records(#args.awaited)) do
  local waiters = lock.state.waiters
  if waiters and waiters[args.waiter] then
    waiters[args.waiter] = now + args.ticket_ttl
    if args.awaited[i] then expire_placeholders(lock) end
  else
    absent[#absent + 1] = i
  end
  advance_line(lock)
  local reserved_count = 0
  for token, permit in pairs(all_permits(lock)) do
    if permit and permit.waiter == args.waiter then -- Only a reserved permit has a waiter.
      permit.ends = now + args.ticket_ttl
      if args.ticket_ttl == 0 or args.unwanted[token] then
        permit = false
      else
        -- A permit that is `kept` while its holder waits for a later lock is no reason for that holder to ask
        -- again, unless break_deadlock has set `in_the_way`. Any other permit means that its turn has come.
        local is_only_kept = permit.kept ~= nil and not permit.in_the_way
        reserved[#reserved + 1] = {i, token, is_only_kept}
      end
      set_permit(lock, token, permit)
    end
    if permit and not (permit.fence or permit.kept) then reserved_count = reserved_count + 1 end
  end
  -- Workers of earlier releases may change permits without updating the state's count of reserved ones, and a count
  -- that is too high would stop the line at MOST_RESERVED. All permits have just been read, so it is set anew.
  lock.state.reserved = reserved_count > 0 and reserved_count or nil
end
advance_lines_and_save()
return cjson.encode({epoch = epoch_start, reserved = reserved, absent = absent})
