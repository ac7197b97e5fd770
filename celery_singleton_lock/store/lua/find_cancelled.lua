-- Tells which of some messages were cancelled. Each worker asks this about twice a second for the jobs that it is
-- running, and once for each step of a spanned workflow that takes no lock. It changes nothing.
--   KEYS   the set of revoked ids
--   args   messages: for each, its id, sent_at and spanned_by, as in message.py
--   reply  cancelled: their positions, counted from 1
--include cancelled

local revoked_key, cancelled = next_key(), {}
for i, each in ipairs(args.messages) do
  if is_noted_as_cancelled(revoked_key, each) then cancelled[#cancelled + 1] = i end
end
return cjson.encode({cancelled = cancelled})
