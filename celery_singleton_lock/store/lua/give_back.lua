-- Waiting messages are about to go back to the broker. Each keeps its number, and for a moment the
-- permits that were reserved for it, whichever worker gets it next.
--   KEYS  for each message: its marker, then record and line of each lock, and of its task
--   args  waiter, memory; messages: each with call, ticket and its holder
--include records lines runs

-- A message at the front of its queue is fetched within this time, if any worker can take it.
local TRAVEL = 2000

write_even_if_full()
for _, each in ipairs(args.messages) do
  local key, token = next_key(), each.holder.token
  local marker = read_marker(key)
  if not marker or marker.pending then leave_marker(key, {pending = true, ticket = each.ticket, ends = now + args.memory}) end
  local last_permit
  for i, lock in ipairs(open_locks(#each.holder.limits)) do
    local permit = permit_of(lock, token)
    if permit and not permit.fence then
      last_permit = {limit = permit.limit, since = now, ends = now + TRAVEL, waiter = 'the broker/0/',
        task = permit.task, id = permit.id}
      put(lock, token, false)
      put(lock, traveller(each.call), last_permit)
    elseif has_line(lock) then
      local ticket = ticket_of(token, each.holder.limits[i], args.waiter, each.holder)
      local score = last_permit and redis.call('ZSCORE', lock.line, ticket)
      if score then last_permit.ticket_left = {lock = i, score = digits(tonumber(score))} end
      redis.call('ZREM', lock.line, ticket)
    end
  end
  leave_task(open_task(each.holder), args.waiter, each.holder)
end
save_all()
return ''
