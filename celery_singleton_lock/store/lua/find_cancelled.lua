-- Tells which of some messages were cancelled, where deliver.lua does not run: for running jobs, for messages that
-- are counting down, and for the steps of a spanned workflow that take no lock. It changes nothing.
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
