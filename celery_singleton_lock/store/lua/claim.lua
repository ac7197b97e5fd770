-- Assigns a call to a run, and tells its caller whether to publish a message. apply_async runs this first, under
-- every policy that merges calls. After 'send' the caller publishes, and then runs confirm.lua, or finish.lua if
-- the publish fails. A caller that cannot reach Redis publishes all the same, and deliver.lua assigns the run.
--   KEYS   the keys of the job: see open_job
--   args   message
--   reply  the verdict 'joined' or 'send'
--include records wakeups runs call_order latest merging cancelled

local job = open_job()
local earlier_claim = job.state.claims[message.call]
local verdict = assign_run(job)
-- The caller may have chosen a task id that was cancelled. The cancelled call must not overwrite this one's result.
local has_chosen_id = message.id and message.needs_own_id and not message.is_retry
if has_chosen_id and verdict.sent_at then keep_result_of(job.revoked_key, message.id, verdict.sent_at) end
local claim = verdict.kind == 'send' and job.state.claims[verdict.run_name]
-- Only a message that has its own claim gets an entry in the call order. A follower shares its run's entry.
local has_own_claim = claim and claim.call == message.call
if has_own_claim and not is_outranked_retry(job) and join_or_begin_order(job, claim) then
  -- If this request is a repeat after a lost reply, the call has just drawn a second rank. The entry under its
  -- first rank has to go, or later calls would wait for it.
  local has_second_rank = earlier_claim and earlier_claim.rank and earlier_claim.rank ~= claim.rank
  if has_second_rank then remove_order_entry(job, earlier_claim.rank) end
  add_claim_to_order(job, claim, message)
  if job.order_record ~= job then save_record(job.order_record) end
end
save_record(job)
index_variant(job)
return cjson.encode(verdict)
