-- A caller asks whether its call needs a message.
--   KEYS   the job's: see open_job
--   args   message
--   reply  'joined' or 'send'
--include records runs call_order latest calls

local job = open_job()
local earlier = job.state.claims[message.call]
local verdict = place(job)
local claim = verdict.kind == 'send' and job.state.claims[verdict.gen]
if claim and claim.call == message.call and not is_outranked_retry(job) and joins_order(job, claim) then
  -- This request may be a repeat, whose first reply was lost. Then the call has drawn a second rank.
  if earlier and earlier.rank and earlier.rank ~= claim.rank then remove_place(job, earlier.rank) end
  place_claim(job, claim, message)
  if job.scope ~= job then save(job.scope) end
end
save(job)
index_variant(job)
return cjson.encode(verdict)
