-- Gives a caller the time of its call, in microseconds, which is above that of every earlier cancel. The message
-- carries it as `sent_at`, so that only later cancels end it. It is not a ticket number, and keeps no turn.
-- apply_async runs this where neither claim.lua nor draw_ticket.lua runs: under "wait" for a call with a countdown,
-- and under "allow" if the caller has chosen the task id. If that id was cancelled, the earlier call is kept from
-- storing REVOKED over this one's result.
--   KEYS   the set of revoked ids
--   args   id: that task id, if the caller has chosen one
--   reply  number
--include cancelled

local number = next_number()
if args.id then keep_result_of(next_key(), args.id, number) end
return cjson.encode({number = number})
