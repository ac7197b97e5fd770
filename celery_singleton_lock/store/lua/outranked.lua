-- Tells which running jobs have to stop under "restart", because a newer call has been published. A thread in each
-- process that runs such jobs asks this a few times a second. It stores nothing and frees no lock: that thread
-- (worker/pool/stopping.py) raises JobReplaced in each such body. It never asks about a workflow's step.
--   KEYS   for each job, its record and its task's record
--   args   ranks: for each job, the rank of the message that is running
--   reply  outranked: the positions of the jobs that are to stop, counted from 1
--include records

-- Whether a higher rank than this one has been published under "restart", by the job's rank state (`newest`). It is
-- false while the task is paused: the newer call could not start, so the running job may as well go on.
local function must_stop(job_key, task_key, rank)
  if is_paused(open_record(task_key)) then return false end
  return tonumber((open_record(job_key).state.newest or {}).restarts or 0) > tonumber(rank)
end

local outranked = {}
for i, rank in ipairs(args.ranks) do
  local job_key = next_key()
  -- With pcall, one damaged record does not keep the other jobs from being stopped.
  local ok, answer = pcall(must_stop, job_key, next_key(), rank)
  if ok and answer then outranked[#outranked + 1] = i end
end
return cjson.encode({outranked = outranked})
