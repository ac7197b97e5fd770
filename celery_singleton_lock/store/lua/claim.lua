-- A caller asks whether its call needs a message.
--   KEYS   the job's: see open_job
--   args   message
--   reply  'joined' or 'send'
--include records runs latest calls

local job = open_job()
local verdict = place(job)
save(job)
index_variant(job)
return cjson.encode(verdict)
