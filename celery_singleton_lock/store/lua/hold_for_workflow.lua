-- Keeps a job's locks for its workflow. The pool runs this when a body with spans_workflow calls replace(), before
-- the workflow is published. No process could send heartbeats while a step is queued. So from now on the permits
-- last until max_hold, unless the workflow's end frees them first with finish.lua.
--   KEYS   the record and line of each lock, the job's first
--   args   holder
--   reply  held: whether it still held all its locks. If not, nothing is changed, and replace() raises LockLost
--include records runs

local locks = open_next_records(#holder.limits)
for _, lock in ipairs(locks) do
  local permit = permit_of(lock, holder.token)
  -- `cap` is when max_hold ends a held permit. spans_workflow requires max_hold, so each held permit has one.
  if not (permit and permit.cap) then return cjson.encode({held = false}) end
end

write_even_if_full()
local job = prepare_job(locks[1])
local run = active_run(job)
if run then apply_event(job, run, 'span') end
for _, lock in ipairs(locks) do
  local permit = permit_of(lock, holder.token)
  -- The permit lasts until `cap`, and is trusted (`doubt`) for as long, since no heartbeat is due.
  permit.workflow, permit.ends, permit.doubt = true, permit.cap, permit.cap
  set_permit(lock, holder.token, permit)
  save_record(lock)
end
return cjson.encode({held = true})
