-- Tells a caller the server's time, in microseconds, as a number that is above that of every earlier cancel.
-- apply_async runs this for two calls for which no other script runs: one under "wait" that has a countdown, and one
-- under "allow" whose caller has chosen its task id.
--   KEYS   the set of revoked ids
--   args   id: that task id, if the caller has chosen one
--   reply  number
--include cancelled

local number = next_number()
if args.id then keep_result_of(next_key(), args.id, number) end
return cjson.encode({number = number})
