-- Notes a task id as cancelled, whether or not any record knows of it: its message may still be on the broker.
-- control.cancel runs this first, and then cancel.lua for each record that has the id. This alone ends only calls
-- that are known to be older than the cancel, and a step that a workflow sends later. It frees nothing, wakes nobody,
-- and stores no result.
--   KEYS  the set of revoked ids
--   args  id; revoked_for: as `lasts` in revoke.lua;
--         may_be_step: the id is also noted as UNSENT_STEP
--include cancelled

local revoked_key = next_key()
write_even_if_full()
local at = next_number()
note_cancelled_id(revoked_key, args.id, at, args.revoked_for)
if args.may_be_step then redis.call('ZADD', revoked_key, now + args.revoked_for, UNSENT_STEP .. args.id) end
raise_last_cancel(revoked_key, at)
return ''
