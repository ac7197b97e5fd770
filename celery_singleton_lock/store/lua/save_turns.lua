-- Takes waiting messages out of their lines, and keeps their turns for whichever worker gets them next. A worker's
-- main process runs this just before it gives them back to the broker, as at a shutdown. Each message's ticket
-- number goes into its marker, and its reserved permits are kept for a moment under a token made from its name.
-- restore_given_back in deliver.lua hands both to the next delivery. A placeholder and an entry in the call order
-- stay where they are.
--   KEYS  for each message: its marker; the record and line of each of its locks; those of its task
--   args  waiter: the process that had them; marker_ttl; messages: for each, call (its name), ticket and holder
--include records lines markers

-- For how many milliseconds a given-back message's permits stay reserved. A message at the front of its queue is
-- fetched within this time, if any worker can take it. After that the permits lapse, and their lines move on.
local KEEP_PERMITS_FOR = 2000

write_even_if_full()
for _, given_back in ipairs(args.messages) do
  local marker_key, its_holder = next_key(), given_back.holder
  update_pending_marker(marker_key, {ticket = given_back.ticket}, now + args.marker_ttl)
  local last_permit
  for i, lock in ipairs(open_next_records(#its_holder.limits)) do
    local permit = permit_of(lock, its_holder.token)
    if permit and not permit.fence then
      -- No process has this waiter's name, so no heartbeat renews the permit. Operators' views show "the broker" as
      -- its worker.
      last_permit = {limit = permit.limit, since = now, ends = now + KEEP_PERMITS_FOR, waiter = 'the broker/0/',
        task = permit.task, id = permit.id}
      set_permit(lock, its_holder.token, false)
      set_permit(lock, given_back_token(given_back.call), last_permit)
    elseif has_line(lock) then
      local ticket = encode_ticket(its_holder.token, its_holder.limits[i], args.waiter, its_holder)
      -- A message that keeps an earlier lock may stand in this line under another number than its marker has. And
      -- when it returns with that permit, join_line would draw it a new one. So the permit notes its position here.
      local score = last_permit and redis.call('ZSCORE', lock.line, ticket)
      if score then last_permit.ticket_left = {lock = i, score = digits(tonumber(score))} end
      redis.call('ZREM', lock.line, ticket)
    end
  end
  leave_task_record(open_task_record(its_holder), args.waiter, its_holder)
end
advance_lines_and_save()
return ''
