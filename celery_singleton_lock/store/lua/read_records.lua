-- Reads records as they are at one moment, for lock_status() and the command line. It saves nothing. admin.py reads
-- the lines afterwards, so those may be newer.
--   KEYS   the records, without their lines
--   reply  now: the server's time; forgot_at: when the epoch began if Redis had lost keys then, and else 0;
--          records: for each key what describe_record returns, or false if it is not in the stored format
--include format records runs

-- Returns a record's state, its permits by token, and a list of its runs that have no permit: claims, lost runs and
-- the recent run. The permit of the active run gets that run's state as `run`. Permits that have lapsed are
-- included, and admin.py skips them. It returns an empty table for a key that does not exist.
local function describe_record(key)
  local stored_state, permits = read_checked_record(key)
  if not stored_state then return {} end
  local job, runs = prepare_job(open_record(key)), {}
  local state = job.state
  for run_name, claim in pairs(state.claims) do runs[#runs + 1] = run_of_claim(run_name, claim) end
  for message_name in pairs(state.lost or {}) do runs[#runs + 1] = lost_run(job, message_name) end
  if state.recent then runs[#runs + 1] = {state = 'done', name = state.recent.gen, fields = state.recent} end
  local active = active_run(job)
  if active then permits[state.run].run = active.state end
  return {state = state, permits = permits, runs = runs}
end

local records = {}
for key in next_key do
  local is_readable, record = pcall(describe_record, key)
  records[#records + 1] = is_readable and record
end
return cjson.encode({now = now, forgot_at = epoch_kind == 'forgot' and tonumber(epoch_start) or 0, records = records})
