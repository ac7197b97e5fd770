-- Reads LAST_CANCEL and KEEPS_RESULT (see _cancelled.lua), and cancels nothing. It has three uses. A worker with
-- countdowns polls it with no arguments, to learn whether there has been a new cancel. A worker asks with `id` before
-- it stores REVOKED. And control.cancel runs it with `keep`, the only case that writes, once a result is final.
--   KEYS   the set of revoked ids
--   args   id, sent_at: of a cancelled message. Without `sent_at`, it counts as older than any KEEPS_RESULT;
--          keep: first set KEEPS_RESULT for that id
--   reply  last_cancel: the score of LAST_CANCEL, if any; keeps_result: whether the result must be left alone
--include cancelled

local revoked_key = next_key()
if args.keep then
  write_even_if_full()
  keep_result_of(revoked_key, args.id, next_number())
end
local kept_since = args.id and score_of_note(revoked_key, KEEPS_RESULT .. args.id) or 0
return cjson.encode({last_cancel = score_of_note(revoked_key, LAST_CANCEL),
  keeps_result = kept_since > score_of_time(args.sent_at or 0)})
