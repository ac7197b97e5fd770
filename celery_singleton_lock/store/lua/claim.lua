-- A caller asks whether its call needs a message.
--   KEYS  epoch, the job, the revoked ids
--   a     call, policy, ttl, memory; delay, expires, route, parent, pinned, wants_result;
--         for a retry: retry, gen, rank
--   reply 'joined' with the id, or 'own' with the generation, rank and due time for the message
--shortcut shortcuts/claim.lua runs first, and must agree with this
--include records jobs place

local job = open_job(KEYS[2])
local verdict = place(job, KEYS[3])
save(job)
return cjson.encode(verdict)
