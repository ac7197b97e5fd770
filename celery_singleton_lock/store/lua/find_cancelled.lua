-- Tells which of some messages were cancelled, where deliver.lua does not run. It changes nothing: its callers stop
-- or drop the messages. A worker polls it for running jobs, and asks it for messages that are counting down and for
-- the steps of a spanned workflow that take no lock. The pool also asks before a body's retry or replace(), after a
-- body that has successors and runs no mark_closing.lua, and after a spanned workflow and each of its steps that
-- takes locks. So does any process in which a spanned workflow's chord fails.
--   KEYS   the set of revoked ids; then the records that the messages count in `jobs`
--   args   messages: for each, those fields of message.py that is_cancelled reads; the token of its delivery; and
--          jobs: how many of KEYS are its own
--   reply  cancelled: their positions, counted from 1
--include cancelled

local revoked_key, cancelled = next_key(), {}
for i, each in ipairs(args.messages) do
  local jobs = {}
  for j = 1, each.jobs or 0 do jobs[j] = {state = cjson.decode(redis.call('HGET', next_key(), 'state') or '{}')} end
  if is_cancelled(revoked_key, each, each.token, nil, jobs) then cancelled[#cancelled + 1] = i end
end
return cjson.encode({cancelled = cancelled})
