-- Under "wait", a job's calls run in the order in which they were made, however the broker delivers them.
--
-- Before it publishes, the caller puts a placeholder into the job's line, with draw_ticket.lua. Tickets behind a
-- placeholder get no permit. At a worker, deliver.lua gives the message's ticket the placeholder's number. The
-- placeholder stays until finish.lua says that the message is over, so the message keeps its turn if it is given back
-- or its worker dies. A cancel or lock_wait removes it sooner. If the message stays away, expire_placeholders in
-- _lines.lua removes it.
--
-- A call with a countdown gets its placeholder only when it asks for its locks. A retry is a new message with
-- a new placeholder, so it goes to the back of the line.

-- The message's placeholder at a stage, SENT or DELIVERED, as it is stored in the line. Where a ticket has its
-- token, this has '~' and the message's name. The '~' sorts it behind the message's own ticket, which has the same
-- number, and admin.py knows a placeholder by it. A broadcast message gets a new name at each worker, and `sent_as`
-- is the one that its caller used.
local function encode_placeholder(stage)
  local name = stage == SENT and message.sent_as or message.call
  return encode_ticket('~' .. name, 1, stage, message)
end

-- Puts the message's placeholder into the job's line at that stage, and returns its ticket number. A placeholder
-- that is there already keeps its number. Otherwise it gets `number`, which the message has brought along, or
-- else a new one at the back. draw_ticket.lua calls this with SENT, and deliver.lua with DELIVERED.
local function put_placeholder(job, stage, number)
  local state = job.state
  if not has_line(job) then redis.call('UNLINK', job.line) end -- Whatever is left in that key has lapsed.
  local found = redis.call('ZSCORE', job.line, encode_placeholder(DELIVERED))
    or redis.call('ZSCORE', job.line, encode_placeholder(SENT))
  number = found and digits(tonumber(found)) or number or next_number()
  if stage == DELIVERED then redis.call('ZREM', job.line, encode_placeholder(SENT)) end
  redis.call('ZADD', job.line, number, encode_placeholder(stage))
  -- `expected` notes that the line has placeholders, and how long a missing message may hold it up. That is at
  -- least the app's lease, however short the task's is, as a dead worker's messages come back only after that.
  local timeout = math.max(message.ttl, args.app_lease)
  state.expected = {ends = now + message.marker_ttl, allowance = timeout, epoch = epoch_start}
  -- If expire_placeholders has a timer (`gap`) running for this message, the message is no longer missing.
  if state.gap and state.gap.number == number then state.gap = nil end
  return number
end

-- Removes the message's placeholder, if it has one, so that later calls can have their turn. finish.lua calls this
-- unless the message is going to be delivered again, and give_up_turn as soon as it is cancelled or has timed out.
-- The caller has to advance the line. An empty line needs no note of placeholders (`expected`).
local function remove_placeholder(job)
  if not job.state.expected then return end
  redis.call('ZREM', job.line, encode_placeholder(SENT), encode_placeholder(DELIVERED))
  if redis.call('EXISTS', job.line) == 0 then job.state.expected = nil end
end
