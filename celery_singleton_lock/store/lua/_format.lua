-- Stored format 1: every field, its type and its meaning. `read_whole` checks a key against this.
-- A type that ends in ! is required. '*' stands for any name. 'digits' is a number as text.

-- A token's place in a record.
local PERMIT = {
  limit = 'number!',  -- how many permits its holder allows in all; 0 for a pause
  since = 'number!',  -- when it was reserved or granted
  ends = 'number!',   -- when it lapses
  task = 'string', id = 'string',
  -- A reserved permit:
  waiter = 'string',  -- the process that holds its ticket, as worker/pid/name
  kept = 'digits',    -- its ticket's number, while that ticket waits at a later lock
  in_the_way = 'boolean', -- a younger ticket that keeps other permits waits for this one
  ticket_left = {lock = 'number!', score = 'string!'}, -- its message was given back, and had stood in that later line
  -- A held permit:
  fence = 'digits',
  worker = 'string', pid = 'number',
  epoch = 'digits',   -- in which it was last renewed
  beat = 'number',    -- when that was
  doubt = 'number',   -- when it will have missed a heartbeat
  cap = 'number',     -- when max_hold ends it
  workflow = 'boolean', -- it lasts until `cap` without a heartbeat, for its holder's workflow
  -- A held permit that is a run also has the fields of RUN, and:
  sealed = 'boolean', -- the run is closing
  copied = 'boolean', -- a second delivery of its message has been seen
}

-- What a run knows in any state.
local RUN = {
  id = 'string',      -- the task id that a joined call is given
  call = 'string',    -- the name of the message that has this id
  gen = 'string',     -- the run's name, which is that of its first message
  stored = 'boolean', -- a result is stored under the id
  stamps = {['*'] = 'string'}, -- the message's stamps, as members of the key `revoked`
  trace = 'string',   -- the span that sent or runs its message, as <trace id>-<span id>
  merged = 'number',  -- how many calls were merged into it
  warned = 'number',  -- that count, when it was last reported as hung
  lent = 'boolean',   -- a joined call may read its result
  shared = 'boolean', -- it has followers, so it must leave a marker
  horizon = 'number', -- when the last of those falls due
}

-- A run that has not started also has:
local CLAIM = {
  kind = 'string!',   -- 'now'; 'later', for a countdown; or 'retry'
  epoch = 'digits',   -- in which it was made
  since = 'number!', due = 'number!', ends = 'number!',
  doubt = 'number!',  -- when its message is overdue, and may have been purged
  patience = 'number', -- for how many leases past due its message is trusted
  route = 'string', expires = 'number', -- its message's
  rank = 'digits',    -- under "latest"
  number = 'digits',  -- of its place in order:<record>, if it has no rank
  arrived = 'boolean', -- a worker made it, for a message of unknown age
}

-- A run that has ended also has, in the state's `recent` or in the key ran:gen:<name>:
local DONE = {
  ends = 'number!',
  finished = 'boolean',  -- its locks are released
  readable = 'boolean',  -- a follower can read its result
  succeeded = 'boolean', -- a follower that needs no value can go on without reading it
}

-- What outlasts a run's permit, should its holder die. It also has:
local STARTED = {
  call = 'string!', ends = 'number!', token = 'string', worker = 'string!',
  fails = 'boolean',  -- a worker is about to store JobLost for it
  tries = 'number!',  -- how often its message has started
  rank = 'digits',    -- under "latest"
}

for _, shape in ipairs({PERMIT, CLAIM, DONE, STARTED}) do
  for name, kind in pairs(RUN) do shape[name] = shape[name] or kind end
end

-- One of the rates that are named for a lock: see _pace.lua. Its digits are microseconds.
local RATE = {
  ends = 'number!',
  gap = 'digits!', lead = 'digits!', slack = 'digits!',
  start = 'digits!',  -- when it allows the next start, if there is no burst
  of_last_start = 'boolean', -- the holder that started last has named it
}

-- The field 'state' of a record. Every other field is a token, with its PERMIT.
local STATE = {
  ends = 'number!',   -- when all of the record has lapsed
  taken = {['*'] = 'number'}, -- for each limit, how many permits were taken under it
  kept = 'number',    -- how many permits are kept by tickets that wait at a later lock
  reserved = 'number', -- how many other permits are reserved
  soonest = 'number', longest = 'number', -- no permit lapses before the first, or after the second
  waiters = {['*'] = 'number'}, -- for each waiter, when its tickets stop counting
  closed = 'number',  -- until then the line does not move, as Redis has forgotten its locks
  expected = {        -- the line has placeholders
    ends = 'number!',
    allowance = 'number!', -- for how long a missing message may hold up the line
    epoch = 'digits', -- in which a placeholder was last written
  },
  gap = {number = 'digits!', since = 'number!'}, -- the placeholder that holds up the line
  pace = {            -- it spaces the starts. Its digits are microseconds
    ends = 'number!',
    gap = 'digits!', lead = 'digits!', slack = 'digits!', of_last_start = 'boolean', -- the RATE that the line moves by
    others = {['*'] = RATE},
    start = 'digits!', reservation = 'digits!', -- when the next of each is due
    token = 'string', id = 'string', -- of the last start
    told = {token = 'string!', due = 'digits!'}, -- the ticket that has set a timer, and for when
  },
  -- A job's record also has:
  claims = {['*'] = CLAIM}, -- by run
  run = 'string',     -- the token whose permit is a run
  started = STARTED,  -- of that run
  lost = {['*'] = STARTED}, -- by message
  recent = DONE,      -- the last good run, during min_interval
  ordered = {ends = 'number!', epoch = 'digits!'}, -- the key order:<record> is in use
  newest = {          -- under "latest"
    rank = 'digits!', -- the highest that was published
    ends = 'number!',
    contested = 'boolean', -- always true. A worker of 0.1 would otherwise delete this table early
    restarts = 'digits', -- the highest that stops a running job
    served = 'digits', -- the highest rank that has started
    since = 'number', -- when the oldest call that has not been served was made
    overdue = 'boolean', -- a call was made max_wait after that
    spared = {rank = 'digits!', ends = 'number!'}, -- if `ordered`, the outranked message that is to run all the same
    waiting = 'digits', ticket = 'digits', token = 'string', waiter = 'string', -- the highest rank in line
  },
}

-- A member of the sorted set line:<record>, whose score is its number: token, limit, waiter, task, id.
local TICKET = {'string!', 'number!', 'string!', 'string!', 'string!'}

-- A member of the sorted set order:<record>, whose score is its rank or number.
local PLACE = {
  call = 'string!', id = 'string', stamps = {['*'] = 'string'}, is_step = 'boolean', -- its message's
  expected = 'number!',   -- when that message falls due, or will have asked again
  counts_from = 'number', -- until then, later calls pass it
  token = 'string', waiter = 'string', -- of the delivery that has asked last
  waits_since = 'number', -- since when that has been waiting for earlier calls
}

-- The other keys:
--   job:<task>:all     a record like any other, for the task's pause and the line behind that
--   ran:call:<name>    what became of a message: {ends}, once it is over. With `copied`, another delivery
--                      may still come. With `pending` it is not over, and `ticket` may be its number in line.
--                      Until `minded_until`, the delivery whose token is `minder` answers for it
--   revoked            a sorted set of revoked ids and stamps; the score is when each is forgotten
--   variants:<record>  a sorted set of the records of calls that differ from that job by their headers

local function fits(value, shape)
  if type(shape) == 'string' then
    local kind, required = string.match(shape, '^(%a+)(!?)$')
    if value == nil then return required == '' end
    if kind == 'digits' then return type(value) == 'string' and string.find(value, '^%d+$') ~= nil end
    if kind == 'number' then return is_number(value) end
    return type(value) == kind
  end
  if type(value) ~= 'table' then return not value end
  for name in pairs(shape['*'] and value or shape) do
    if not fits(value[name], shape['*'] or shape[name]) or shape['*'] and not value[name] then return false end
  end
  return true
end

local function decoded(text, shape)
  local value = cjson.decode(text)
  assert(value and fits(value, shape) and cjson.encode(value)) -- cjson reads NaN, but cannot write it.
  return value
end

-- A record's state and permits. It raises an error unless they are in this format.
local function read_whole(key)
  local fields, state, permits = redis.call('HGETALL', key), nil, {}
  for i = 1, #fields, 2 do
    if fields[i] == 'state' then
      state = decoded(fields[i + 1], STATE)
    else
      local permit = decoded(fields[i + 1], PERMIT)
      assert(permit.fence and permit.worker and permit.pid and permit.doubt or not permit.fence and permit.waiter)
      permits[fields[i]] = permit
    end
  end
  assert(not (state and state.taken) or state.soonest and state.longest)
  for name, shape in pairs(state and STATE or {}) do -- To Lua, a list is a table too.
    assert(not (type(shape) == 'table' and state[name] and state[name][1]))
  end
  for limit in pairs(state and state.taken or {}) do assert(tonumber(limit)) end
  return state, permits
end
