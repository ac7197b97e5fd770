-- Keeps the order of a job's calls where they cannot be merged or replaced: calls that a header keeps apart,
-- and under "latest", the steps of workflows. Otherwise an older call could run after the newest.
--
-- The key order:<record> has a place for each run that has yet to start, by the number of its call. A run
-- with a rank keeps its place until its message is over, as it may retry or be delivered again. Only the
-- first may ask for its locks; the others wait in no line. _format.lua defines a place's fields.
--
-- `job.order` is that key, and `job.scope` its record: the one that a job's variants share, else the job's own.
-- The key is only used while that record's state has `ordered`, so other jobs never touch it.

-- Under "latest", a call waits for an earlier one whose countdown ends within this time. One that is due
-- later runs at its time: a step that is planned for tomorrow must not hold up today's calls.
local LONGEST_COUNTDOWN = 60000
-- Under the other policies it waits only for calls that are due, give or take the machines' clocks.
local CLOCK_SKEW = 1000

local function is_ordered(job)
  local ordered = job.scope and job.scope.state.ordered
  return ordered and ordered.epoch == born and now < ordered.ends
end

-- The place with that number, and the text that it is stored as.
local function place_at(job, number)
  local text = redis.call('ZRANGEBYSCORE', job.order, number, number)[1]
  return text and cjson.decode(text), text
end

local function put_place(job, number, place)
  local _, old = place_at(job, number)
  local text, ordered = cjson.encode(place), job.scope.state.ordered
  redis.call('ZADD', job.order, number, text)
  if old and old ~= text then redis.call('ZREM', job.order, old) end
  ordered.ends = math.max(ordered.ends, place.expected + message.memory)
  keep_until(job.order, ordered.ends)
end

local function remove_place(job, number)
  redis.call('ZREMRANGEBYSCORE', job.order, number, number)
end

-- Gives a run that has just been claimed its place. `who` is its message, as far as that is known.
local function place_claim(job, claim, who)
  claim.number = not claim.rank and (claim.number or next_number()) or nil
  local lead = not claim.rank and CLOCK_SKEW or claim.kind ~= 'retry' and LONGEST_COUNTDOWN
  put_place(job, claim.rank or claim.number, {call = claim.call, id = who.id, stamps = who.stamps, is_step = who.is_step,
    expected = claim.due, counts_from = lead and claim.due - lead or nil})
end

-- Whether the message is to keep to the order. The first that cannot be merged or replaced begins one.
local function joins_order(job, claim)
  -- These go ahead of calls that wait out a min_interval, unless "latest" needs them to run in their turn.
  if (message.is_retry or message.overrides) and not (message.policy.replaces or claim and claim.number) then return false end
  if is_ordered(job) then return true end
  if not (message.variants_exclude or message.is_step and message.policy.replaces) then return false end
  redis.call('UNLINK', job.order) -- All that is in it has lapsed.
  job.scope.state.ordered = {epoch = born, ends = now}
  for _, earlier in pairs(job.scope.state.claims or {}) do
    if earlier.call ~= message.call then place_claim(job, earlier, earlier) end
  end
  return true
end

-- The run of this claim will not start, unless it is a workflow's step.
local function drop_place(job, claim)
  local number = is_ordered(job) and (claim.rank or claim.number)
  local place = number and place_at(job, number)
  if place and not (place.is_step and claim.rank) then remove_place(job, number) end
end
