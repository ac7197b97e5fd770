-- A run's body is about to replace itself with a workflow. Nothing can beat for a step that is
-- queued, so from now on its permits last until max_hold, unless the workflow's end frees them.
--   KEYS   record and line of each lock, the job's first
--   args   holder
--   reply  whether it still had all its locks
--include records runs

local locks = open_locks(#holder.limits)
for _, lock in ipairs(locks) do
  local permit = permit_of(lock, holder.token)
  if not (permit and permit.cap) then return cjson.encode({held = false}) end
end

write_even_if_full()
local job = as_job(locks[1])
local run = seated_run(job)
if run then move(job, run, 'span') end
for _, lock in ipairs(locks) do
  local permit = permit_of(lock, holder.token)
  permit.workflow, permit.ends, permit.doubt = true, permit.cap, permit.cap
  put(lock, holder.token, permit)
  save(lock)
end
return cjson.encode({held = true})
