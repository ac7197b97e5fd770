-- Which running jobs a newer call is to restart.
--   KEYS   each one's record, and its task's
--   args   ranks: of each one's message
--   reply  the positions of those that are to stop
--include records

local function is_outranked(job, task, rank)
  if is_paused(open(task)) then return false end -- The newer call could not start.
  return tonumber((open(job).state.newest or {}).restarts or 0) > tonumber(rank)
end

local outranked = {}
for i, rank in ipairs(args.ranks) do
  local job = next_key()
  local ok, answer = pcall(is_outranked, job, next_key(), rank) -- A bad record must not hide the others.
  if ok and answer then outranked[#outranked + 1] = i end
end
return cjson.encode({outranked = outranked})
