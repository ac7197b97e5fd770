-- A run's body is about to replace itself with a workflow. Nothing can beat for a step that is
-- queued, so from now on its seats last until max_hold, unless the workflow's end frees them.
--   KEYS   record and line of each lock, the job's first
--   args   holder
--   reply  whether it still had all its locks
--include records runs

local locks = open_locks(#holder.limits)
for _, lock in ipairs(locks) do
  local seat = seat_of(lock, holder.token)
  if not (seat and seat.cap) then return cjson.encode({held = false}) end
end

write_even_if_full()
local job = as_job(locks[1])
local run = seated_run(job)
if run then move(job, run, 'span') end
for _, lock in ipairs(locks) do
  local seat = seat_of(lock, holder.token)
  seat.workflow, seat.ends, seat.doubt = true, seat.cap, seat.cap
  put(lock, holder.token, seat)
  save(lock)
end
return cjson.encode({held = true})
