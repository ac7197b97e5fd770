-- Under "wait", a message's turn at its job is fixed at the call, by a placeholder in the job's line.
-- For such a message, a script's args also have app_lease.

local function placeholder(stage)
  return placeholder_of(stage == SENT and message.sent_as or message.call, stage, message)
end

-- Puts the message's placeholder in line, or finds it there. Returns its number.
local function keep_turn(job, stage, number)
  if not has_line(job) then redis.call('UNLINK', job.line) end -- All that is in it has lapsed.
  local found = redis.call('ZSCORE', job.line, placeholder(SEEN)) or redis.call('ZSCORE', job.line, placeholder(SENT))
  number = found and digits(tonumber(found)) or number or next_number()
  if stage == SEEN then redis.call('ZREM', job.line, placeholder(SENT)) end
  redis.call('ZADD', job.line, number, placeholder(stage))
  -- A dead worker's messages come back after the app's lease, however short the task's own is.
  local allowance = math.max(message.ttl, args.app_lease)
  job.state.expected = {ends = now + message.memory, allowance = allowance, epoch = born}
  if job.state.gap and job.state.gap.number == number then job.state.gap = nil end
  return number
end

local function give_up_turn(job)
  if not job.state.expected then return end
  redis.call('ZREM', job.line, placeholder(SENT), placeholder(SEEN))
  if redis.call('EXISTS', job.line) == 0 then job.state.expected = nil end
end
