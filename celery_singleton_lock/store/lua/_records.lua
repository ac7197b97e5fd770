-- A record is the hash behind one lock or one job. Its field 'state' holds
--   taken    {limit: how many seats were taken under that limit}
--   kept     how many seats are kept by tickets that wait at another lock
--   soonest  no seat lapses before this       longest  nor after this
--   waiters  {waiter: when its tickets stop counting}
--   closed   the end of a grace period
--   ends     when all of the record has lapsed
-- and, for a job, what _jobs.lua adds. Every other field is a token and its seat. A seat with a
-- fence is a lease; one without is reserved for a ticket.

local opened = {}

local function seat_of(record, token)
  if record.seats[token] == nil then
    local stored = record.state.taken and redis.call('HGET', record.key, token)
    record.seats[token] = stored and cjson.decode(stored) or false
  end
  return record.seats[token]
end

-- Reads every seat, so it is kept off the paths that each job takes. A freed seat is false.
local function all_seats(record)
  local fields = redis.call('HGETALL', record.key)
  for i = 1, #fields, 2 do
    if fields[i] ~= 'state' and record.seats[fields[i]] == nil then
      record.seats[fields[i]] = cjson.decode(fields[i + 1])
    end
  end
  return record.seats
end

local function tally(state, seat, change)
  local taken, limit = state.taken or {}, tostring(seat.limit)
  taken[limit] = (taken[limit] or 0) + change
  if taken[limit] == 0 then taken[limit] = nil end
  state.taken = next(taken) and taken
  if seat.kept then state.kept = (state.kept or 0) + change end
end

-- Gives the token this seat in place of the one it has; false frees it.
local function put(record, token, seat)
  local state, old = record.state, seat_of(record, token)
  if not (old or seat) then return end
  if old then tally(state, old, -1) end
  if not state.taken then state.soonest, state.longest, state.kept = nil, nil, nil end
  if seat then
    tally(state, seat, 1)
    state.soonest = math.min(state.soonest or seat.ends, seat.ends)
    state.longest = math.max(state.longest or seat.ends, seat.ends)
  end
  record.seats[token], record.changed[token] = seat, true
end

-- Where limits differ the smallest applies. That also makes a reader a seat with a huge limit.
local function has_room(record, limit)
  local count = 0
  for other, n in pairs(record.state.taken or {}) do
    count, limit = count + n, math.min(limit, tonumber(other))
  end
  return count < limit
end

local function open(key, line)
  if opened[key] then return opened[key] end
  local stored = redis.call('HGET', key, 'state')
  local state = stored and cjson.decode(stored) or {}
  local record = {key = key, line = line, state = state, seats = {}, changed = {}}
  opened[key] = record
  if state.taken and state.soonest <= now then
    state.soonest = state.longest
    for token, seat in pairs(all_seats(record)) do
      if seat.ends <= now then
        put(record, token, false)
      else
        state.soonest = math.min(state.soonest, seat.ends)
      end
    end
  end
  return record
end

-- The records of `count` locks, whose keys are pairs of record and line from KEYS[first] on.
local function open_locks(first, count)
  local locks = {}
  for i = 1, count do locks[i] = open(KEYS[first + 2 * i - 2], KEYS[first + 2 * i - 1]) end
  return locks
end

local function save(record)
  local state = record.state
  local ends = math.max(state.longest or 0, state.recent and state.recent.ends or 0,
    state.newest and state.newest.ends or 0)
  for _, lapses in pairs(state.waiters or {}) do ends = math.max(ends, lapses) end
  for _, claim in pairs(state.claims or {}) do ends = math.max(ends, claim.ends) end
  if ends <= now then
    if state.ends then redis.call('DEL', record.key) end
    return
  end
  local moved = ends ~= state.ends
  state.ends = ends
  redis.call('HSET', record.key, 'state', cjson.encode(state))
  for token in pairs(record.changed) do
    if record.seats[token] then
      redis.call('HSET', record.key, token, cjson.encode(record.seats[token]))
    else
      redis.call('HDEL', record.key, token)
    end
  end
  if moved then keep_until(record.key, ends) end
  if state.waiters and record.line then keep_until(record.line, ends) end
end
