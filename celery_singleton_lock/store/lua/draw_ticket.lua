-- A caller draws its message's number in the job's line.
--   KEYS   the job's record and line
--   args   message, app_lease
--   reply  the number
--include records lines placeholders

local job = open_locks(1)[1]
local ticket = keep_turn(job, SENT)
save(job)
return cjson.encode({ticket = ticket})
