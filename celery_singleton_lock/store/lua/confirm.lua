-- Notes that a caller has published the message for which claim.lua said 'send'. Only now can other calls join
-- it, or does it replace older ones, because until now the publish could have failed. The caller waits for the
-- reply only under "latest" and "restart", and never repeats a request that fails, so a message can arrive
-- unconfirmed.
--   KEYS  the keys of the job: see open_job
--   args  message; due: when it falls due, as claim.lua replied
--include records wakeups runs call_order latest merging

local job = open_job()
-- The claim is gone if a worker has started the run already. Then only a rank is left to note.
if job.state.claims[message.run_name] or message.rank then
  confirm_claim(job, message.run_name, args.due)
  save_record(job)
  index_variant(job)
end
return ''
