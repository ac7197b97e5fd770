-- Marks a run as closing, so that calls no longer join it as a running job. Celery stores a result and sends its
-- callbacks before any hook can release the locks, and a caller who has seen that outcome must get a new run. The
-- pool runs this when a body ends whose outcome someone can see, if its policy merges calls or its task has a
-- lock_wait, and the main process when a body is cut off. It frees no lock: finish.lua does that later.
--   KEYS   the job's record; under lock_wait, also the records of the holder's other locks
--   args   token: that of the holder, whose run is marked if it is the active one;
--          failed: the message's name (`call`) and its lease (`ttl`). Only the main process sends this, as the
--          delivery that it has failed may not have been granted its locks yet;
--          min_interval: sent only if the body succeeded. Calls within it join the run all the same
--   reply  cancelled: present if the run was cancelled. The pool then drops the body's outcome, and stores REVOKED
--include records runs

local job = prepare_job(open_record(next_key()))
local run = job.state.run == args.token and active_run(job)
if not (run or args.failed) then return '' end

write_even_if_full()
if not run then
  -- Celery can fail a message before its grant, at a hard time limit or when its child dies. Its claim becomes
  -- overdue, so calls send followers. The claim is not withdrawn, because the message may be requeued.
  job.state.failed = {call = args.failed.call, token = args.token, ends = now + args.failed.ttl}
  for _, claim in pairs(job.state.claims) do
    if claim.call == args.failed.call then claim.doubt = now end
  end
  save_record(job)
  return ''
end
apply_event(job, run, 'close')
if args.min_interval and not run.fields.cancelled then set_recent_run(job, run.fields, args.min_interval) end
save_record(job)
-- A job that meets this holder at a named lock cannot read this job's record. So the permits there are marked too,
-- for is_about_to_be_free in _lock_wait.lua.
for key in next_key do
  local lock = open_record(key)
  local permit = permit_of(lock, args.token)
  if permit then
    permit.sealed = true
    set_permit(lock, args.token, permit)
    save_record(lock)
  end
end
return run.fields.cancelled and cjson.encode({cancelled = true}) or ''
