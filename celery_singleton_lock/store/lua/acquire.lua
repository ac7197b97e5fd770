-- Takes all of a holder's locks or none, where there is no message: in hold(), and in a direct call.
--   KEYS   record and line of each lock, and of its task (see open_task)
--   args   holder, bid
--   reply  'granted' or 'wait'
--include records lines locks

local verdict = acquire(open_own_locks(), args.bid)
save_all()
return cjson.encode(verdict)
