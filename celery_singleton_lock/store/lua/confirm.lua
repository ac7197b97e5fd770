-- The caller has published its message. Until now nobody could join it, as the publish might fail.
--   KEYS  the job's: see open_job
--   args  message; due, as claim.lua gave it
--include records runs call_order latest calls

local job = open_job()
if job.state.claims[message.gen] or message.rank then
  confirm(job, message.gen, args.due)
  save(job)
  index_variant(job)
end
return ''
