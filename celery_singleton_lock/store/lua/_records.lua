-- A record is the hash behind one lock or one job: a state, and a permit for each token that has one.
-- _format.lua defines their fields. A script opens records, changes them in memory, and saves them.

local opened = {}
-- The token of an operator's pause.
local PAUSE = 'pause'

-- False if the token has no permit.
local function permit_of(record, token)
  if record.permits[token] == nil then
    local stored = record.state.taken and redis.call('HGET', record.key, token)
    record.permits[token] = stored and cjson.decode(stored) or false
  end
  return record.permits[token]
end

-- Reads every permit, so it is kept off the paths that each job takes. A freed permit is false.
local function all_permits(record)
  local fields = redis.call('HGETALL', record.key)
  for i = 1, #fields, 2 do
    if fields[i] ~= 'state' and record.permits[fields[i]] == nil then
      record.permits[fields[i]] = cjson.decode(fields[i + 1])
    end
  end
  return record.permits
end

local function added(count, change)
  count = (count or 0) + change
  return count > 0 and count or nil
end

local function tally(state, permit, change)
  local taken, limit = state.taken or {}, tostring(permit.limit)
  taken[limit] = added(taken[limit], change)
  state.taken = next(taken) and taken
  if permit.kept then
    state.kept = added(state.kept, change)
  elseif not permit.fence then
    state.reserved = added(state.reserved, change)
  end
end

-- Gives the token this permit in place of the one it has; false frees it.
local function put(record, token, permit)
  local state, old = record.state, permit_of(record, token)
  if not (old or permit) then return end
  if old then tally(state, old, -1) end
  if not state.taken then state.soonest, state.longest, state.kept, state.reserved = nil, nil, nil, nil end
  if permit then
    tally(state, permit, 1)
    state.soonest = math.min(state.soonest or permit.ends, permit.ends)
    state.longest = math.max(state.longest or permit.ends, permit.ends)
  end
  record.permits[token], record.changed[token] = permit, true
end

-- Where limits differ the smallest applies. That also makes a reader a permit with a huge limit.
local function has_room(record, limit)
  local count = 0
  for other, n in pairs(record.state.taken or {}) do
    count, limit = count + n, math.min(limit, tonumber(other))
  end
  return count < limit
end

local function is_paused(record)
  return (record.state.taken or {})['0'] ~= nil
end

local function drop_lapsed_permits(record)
  local state = record.state
  state.soonest = state.longest
  for token, permit in pairs(all_permits(record)) do
    if permit.ends <= now then put(record, token, false) else state.soonest = math.min(state.soonest, permit.ends) end
  end
end

-- Redis has come back from a snapshot or a replica, with a line whose placeholders may stand for
-- messages that are over by now. Each would hold up the line for a lease. So the line starts empty:
-- every waiter asks again in a new epoch, and its tickets keep their numbers.
local function drop_line_of_past_epoch(record)
  local state = record.state
  if not (record.line and state.expected.epoch) or state.expected.epoch == born then return end
  redis.call('UNLINK', record.line)
  state.expected, state.waiters, state.gap = nil, nil, nil
end

local function open(key, line)
  if opened[key] then return opened[key] end
  local stored = redis.call('HGET', key, 'state')
  local state = stored and cjson.decode(stored) or {}
  local record = {key = key, line = line, state = state, permits = {}, changed = {}}
  opened[key], opened[#opened + 1] = record, record
  if state.taken and state.soonest <= now then drop_lapsed_permits(record) end
  if state.expected and state.expected.ends <= now then state.expected = nil end
  if state.expected then drop_line_of_past_epoch(record) end
  if state.pace and state.pace.ends <= now then state.pace = nil end
  return record
end

-- Opens the next `count` records. Each has two keys: its own, and its line's.
local function open_locks(count)
  local locks = {}
  for i = 1, count do
    local key = next_key()
    locks[i] = open(key, next_key())
  end
  return locks
end

-- The last two keys of a holder that has a task are that task's record and line. They exist only from
-- a pause until its line has gone, so this is all that a pause costs an ordinary job.
local function open_task(who)
  if not who.task then return nil end
  local key, line = next_key(), next_key()
  return redis.call('EXISTS', key) == 1 and open(key, line) or nil
end

-- When the last thing that the state speaks of lapses.
local function last_deadline(state)
  local ends = state.longest or 0
  local function outlast(part) ends = math.max(ends, part and part.ends or 0) end
  for _, lapses in pairs(state.waiters or {}) do ends = math.max(ends, lapses) end
  for _, claim in pairs(state.claims or {}) do outlast(claim) end
  for _, lost in pairs(state.lost or {}) do outlast(lost) end
  outlast(state.expected)
  outlast(state.pace)
  outlast(state.started)
  outlast(state.recent)
  outlast(state.newest)
  outlast(state.ordered)
  return ends
end

local function save(record)
  local state, ends = record.state, last_deadline(record.state)
  if ends <= now then
    if state.ends then redis.call('DEL', record.key) end
    state.ends = nil
    return
  end
  local moved = ends ~= state.ends
  state.ends = ends
  redis.call('HSET', record.key, 'state', cjson.encode(state))
  for token in pairs(record.changed) do
    if record.permits[token] then
      redis.call('HSET', record.key, token, cjson.encode(record.permits[token]))
    else
      redis.call('HDEL', record.key, token)
    end
  end
  if moved then keep_until(record.key, ends) end
  if record.line and (state.waiters or state.expected) then keep_until(record.line, ends) end
end
