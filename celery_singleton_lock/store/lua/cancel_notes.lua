-- Reads the two kinds of note in _cancelled.lua that end no message.
--   KEYS   the set of revoked ids
--   args   id, sent_at: of a cancelled message, if any; keep: first note that the result under that id is final
--   reply  last_cancel: the score of LAST_CANCEL, if any; keeps_result: whether KEEPS_RESULT applies to it
--include cancelled

local revoked_key = next_key()
if args.keep then
  write_even_if_full()
  keep_result_of(revoked_key, args.id, next_number())
end
local kept_since = args.id and score_of_note(revoked_key, KEEPS_RESULT .. args.id) or 0
return cjson.encode({last_cancel = score_of_note(revoked_key, LAST_CANCEL),
  keeps_result = kept_since > score_of_time(args.sent_at or 0)})
