-- Reads records as they are at one moment, and changes nothing.
--   KEYS   the records
--   reply  the time; when Redis last forgot; and for each record its state, its permits and its runs,
--          or false if it is not in the stored format
--include format records runs

local function look(key)
  local stored, permits = read_whole(key)
  if not stored then return {} end
  local job, runs = as_job(open(key)), {}
  local state = job.state
  for gen, claim in pairs(state.claims) do runs[#runs + 1] = claimed_run(gen, claim) end
  for name in pairs(state.lost or {}) do runs[#runs + 1] = lost_run(job, name) end
  if state.recent then runs[#runs + 1] = {state = 'done', gen = state.recent.gen, facts = state.recent} end
  local seated = seated_run(job)
  if seated then permits[state.run].run = seated.state end
  return {state = state, permits = permits, runs = runs}
end

local records = {}
for key in next_key do
  local readable, record = pcall(look, key)
  records[#records + 1] = readable and record
end
return cjson.encode({now = now, forgot = past == 'forgot' and tonumber(born) or 0, records = records})
