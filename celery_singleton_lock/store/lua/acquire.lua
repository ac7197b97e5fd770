-- Takes all of a holder's locks or none, for a holder that has no message: hold(), or a direct call of a task.
-- A holder that has to wait runs this again each time that it is woken.
--   KEYS   the record and line of each lock; then those of the holder's task, if it has one
--   args   holder; request: see _locks.lua
--   reply  the verdict 'granted' or 'wait'
--include records lines locks

local verdict = acquire(open_holder_locks(), args.request)
advance_lines_and_save()
return cjson.encode(verdict)
