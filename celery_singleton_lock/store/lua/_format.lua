-- Stored format 1: every field that the scripts store, with its type and its meaning. Workers of
-- several releases share these keys, so a stored name never changes. Where one is cryptic, its plain
-- name follows it in [brackets].
--
-- check.lua and read_records.lua test keys against these tables. Other scripts trust what they read.
-- A type that ends in ! is required. '*' stands for any name. 'digits' is a whole number stored as text,
-- because cjson would round it. Unless a comment says otherwise, a time is in milliseconds on the
-- server's clock, and `ends` is the time at which the table that has it expires.

-- A permit: one token's share of a record. It is the value of the record's field that is named by the token.
local PERMIT = {
  limit = 'number!',  -- how many permits its holder allows in this record, its own included; 0 for a pause
  since = 'number!',  -- when it was reserved or granted
  ends = 'number!',   -- when it lapses, unless a heartbeat renews it first
  task = 'string', id = 'string', -- its holder's task name and task id; hold() has neither

  -- Only a reserved permit has these. Its holder has had its turn, but has not started.
  waiter = 'string',  -- the process that keeps it alive and is woken for it, as <worker>/<pid>/<random name>
  -- [kept by ticket] Its holder keeps it while waiting for a later lock. The value is that holder's ticket
  -- number, which break_deadlock in _locks.lua compares to tell the older holder from the younger.
  kept = 'digits',
  -- [must ask again] It is `kept`, and a younger holder that keeps other permits waits for it, which may be
  -- a deadlock. renew_tickets.lua then tells this permit's holder to ask again, in case a wake-up was lost.
  in_the_way = 'boolean',
  -- save_turns.lua keeps this permit for a message that also stood in the line of a later lock. This says
  -- which of the holder's locks that was, and the ticket's score there, so that the next delivery gets it back.
  ticket_left = {lock = 'number!', score = 'string!'},

  -- Only a held permit has these. A permit is held if, and only if, it has a fence.
  fence = 'digits',   -- the number that the holder sees as lease.fence; '0' for a pause
  worker = 'string', pid = 'number', -- the process that holds it
  epoch = 'digits',   -- the start time of the epoch in which it was granted or last renewed
  beat = 'number',    -- [last heartbeat] when it was granted or last renewed
  -- [trusted until] When its holder will have missed a heartbeat. From then on no call joins its run, and an
  -- operator can free it without --force. The lock stays held all the same, until `ends`.
  doubt = 'number',
  -- [latest end] No renewal extends it past this time: its grant, plus max_hold, plus up to a second in which
  -- the body can stop. The holder's own process raises LockLost at max_hold. Absent without max_hold.
  cap = 'number',
  workflow = 'boolean', -- it is held for a workflow (spans_workflow), so it lasts until `cap` with no heartbeat

  -- A job's held permit that stands for a run also has the fields of RUN, and these.
  -- [closing] The run's body has ended or is being cut off, so no new call may join it as a running job. The locks
  -- are still held, and calls within min_interval still join the run, through the state's `recent`. Under
  -- lock_wait, the run's permits at its other locks get this field too.
  sealed = 'boolean',
  copied = 'boolean', -- a copy of its message has arrived, or may have, so the message's marker must outlast the ack
  -- cancel.lua has marked the run, which keeps its locks until it has stopped. No new call joins it, and
  -- finish.lua leaves neither a run marker nor `recent`. A run that was closing already still stores its outcome.
  cancelled = 'boolean',
}

-- The fields that a run can have in any state. They are added to PERMIT, CLAIM, DONE and STARTED below.
local RUN = {
  id = 'string',      -- the task id that is given to a call that joins the run
  call = 'string',    -- [message name] the name of the message that has this task id. Its copies share the name
  gen = 'string',     -- [run name] the name of the run's first message. Retries and followers carry it
  stored = 'boolean', -- [stores a result] the message stores its result in the backend, under `id`
  stamps = {['*'] = 'string'}, -- the message's Celery stamps, spelled as they would be in the key `revoked`
  trace = 'string',   -- the tracing span that sent or runs the message, as <trace id>-<span id>
  merged = 'number',  -- how many calls have joined the run, follow it, or were replaced by it
  warned = 'number',  -- the value of `merged` when a caller was last told that the job looks hung
  lent = 'boolean',   -- [result is shared] a call that joined may read the result, so forget() must leave it
  shared = 'boolean', -- [has followers] other messages of the run may arrive, so it leaves a marker at its end
  horizon = 'number', -- [last follower due] when the last of those messages falls due. The marker outlasts it
}

-- A claim: a run that has not started. It has the fields of RUN, where `id` is absent until the caller has
-- confirmed that the message is on the broker.
local CLAIM = {
  kind = 'string!',   -- 'now'; 'later', if the call has a countdown or an eta; or 'retry', until that is overdue
  epoch = 'digits',   -- the start time of the epoch in which the claim was made
  since = 'number!',  -- when the claim was made
  due = 'number!',    -- when its message may start
  ends = 'number!',
  -- [trusted until] When its message is overdue or has expired. It may have been purged, so from then on a
  -- duplicate call sends a follower instead of joining.
  doubt = 'number!',
  patience = 'number', -- [trusted leases] for how many leases past `due` this claim is trusted; 1 if absent
  route = 'string',   -- the queue, exchange, routing key and priority, if the call chose any
  expires = 'number', -- when its message expires, by Celery's option `expires`
  rank = 'digits',    -- under "latest" and "restart": the call's rank. A newer call has a higher one
  number = 'digits',  -- [order number] its score in order:<record>, if it has an entry there and no rank
  -- [age unknown] Under "latest": a worker made this claim, for a message that arrived with neither a claim
  -- nor a rank, such as one from send_task. Its rank tells when it arrived, not when it was sent.
  arrived = 'boolean',
}

-- A run that has ended, with the fields of RUN. It is stored in the run's marker, ran:gen:<run name>, for
-- followers; and in the state's `recent`, for calls within min_interval.
local DONE = {
  ends = 'number!',
  finished = 'boolean',  -- in `recent`: finish.lua has run. Without it, the run is still closing
  readable = 'boolean',  -- in the marker: a follower can read the run's result from the backend
  -- In the marker: the run's exception as JSON, with which its followers fail. It is stored only if there are some
  -- and they cannot read it from the backend: it is not stored there, or only its caller can read it, as with rpc://.
  error = 'string',
  succeeded = 'boolean', -- in the marker: a follower that needs no value can go on without reading the result
}

-- The note that a message has started its body, with the fields of RUN. It outlasts the run's permit, so that the
-- next delivery can tell that the body was cut off or has lost its lease. It then moves from `started` to `lost`.
local STARTED = {
  call = 'string!', ends = 'number!',
  token = 'string', worker = 'string!', -- of the delivery that started
  fails = 'boolean',  -- [is being failed] a later delivery was told to store JobLost, so no other outcome counts
  tries = 'number!',  -- how many times the message has started; see MOST_TRIES in deliver.lua
  rank = 'digits',    -- under "latest" and "restart": the message's rank
}

for _, shape in ipairs({PERMIT, CLAIM, DONE, STARTED}) do
  for name, kind in pairs(RUN) do shape[name] = shape[name] or kind end
end

-- One of the rates that holders have named for a lock: see _rates.lua. Its digits are microseconds.
local RATE = {
  ends = 'number!',
  gap = 'digits!',    -- [interval] the time between two starts
  lead = 'digits!',   -- [burst time] how long before `start` a holder may start: (burst - 1) * interval
  slack = 'digits!',  -- [lateness forgiven] how late a start may be without delaying the next, if others wait
  start = 'digits!',  -- [next start] when this rate would allow the next start, if it had no burst
  of_last_start = 'boolean', -- the holder that started last named this rate
}

-- The field 'state' of a record. Every other field of the hash is a token, with its PERMIT.
local STATE = {
  ends = 'number!',   -- when the last thing in the record expires, and with it the key

  -- A summary of the permits, which saves the scripts from reading them all.
  taken = {['*'] = 'number'}, -- [permits by limit] for each limit, how many permits, reserved or held, have it
  kept = 'number',    -- how many permits are kept by holders that wait for a later lock
  reserved = 'number', -- how many other permits are reserved; at MOST_RESERVED in _lines.lua the line stops
  soonest = 'number', -- [earliest expiry] no permit lapses before this time
  longest = 'number', -- [latest expiry] no permit lapses after this time

  -- For each waiting process, the time until which its tickets in this record's line are valid.
  waiters = {['*'] = 'number'},
  closed = 'number',  -- [grace period ends] the line does not move until then, as a new epoch has begun
  expected = {        -- [placeholders] present while the line may have placeholders: see _placeholders.lua
    ends = 'number!',
    allowance = 'number!', -- [timeout] for how many milliseconds a placeholder may hold up the line
    epoch = 'digits', -- the start time of the epoch in which a placeholder was last written
  },
  -- [blocking placeholder] The ticket number of the placeholder at the front, while the lock is free and
  -- tickets wait behind it; and since when placeholders have held up the line.
  gap = {number = 'digits!', since = 'number!'},

  pace = {            -- [rate state] see _rates.lua. Its digits are microseconds
    ends = 'number!',
    -- The RATE by which the line moves at present:
    gap = 'digits!', lead = 'digits!', slack = 'digits!', start = 'digits!', of_last_start = 'boolean',
    others = {['*'] = RATE}, -- the other rates that holders have named for this lock
    reservation = 'digits!', -- [next reservation] like `start`, but it counts reservations
    token = 'string', id = 'string', -- the token and task id of the holder that started last
    -- [timer] The token at the front of the line that was told to set a timer, and for what time.
    told = {token = 'string!', due = 'digits!'},
  },

  -- Only a job's record has the rest.
  claims = {['*'] = CLAIM}, -- the runs that have not started, by run name
  run = 'string',     -- [active run's token] the token whose permit stands for a run. A direct call's does not
  started = STARTED,  -- the message that has started that run
  lost = {['*'] = STARTED}, -- by message name, the messages that had started when their worker died
  recent = DONE,      -- under "join" and "raise": the last run, if it did not fail and its min_interval has not passed
  -- The last delivery that Celery has failed before its grant: its message's name, and its token. mark_closing.lua
  -- writes this, and finish.lua removes it. No call joins that delivery, even if it is then granted its locks.
  failed = {call = 'string!', token = 'string!', ends = 'number!'},
  cancelled = {       -- the job was cancelled: see _cancelled.lua
    ends = 'number!',
    at = 'digits!',   -- when, in microseconds. A message whose `sent_at` is not above this is cancelled
    spared = {['*'] = 'boolean'}, -- if only waiting calls were cancelled: the running ids, whose retries go on
  },
  -- The names of the processes that have had a message of this job waiting outside this record's line: at another
  -- lock, at its task's pause, or for earlier calls. cancel.lua wakes them. No single name is removed: finish.lua
  -- drops them all once the job has no claim and no placeholder.
  waiting_elsewhere = {['*'] = 'boolean'},
  ordered = {         -- present while the key order:<record> is in use: see _call_order.lua
    ends = 'number!', epoch = 'digits!',
    -- A call with the order number `below` has waited for the entries before it since this time.
    awaited = {below = 'digits!', since = 'number!'},
  },
  newest = {          -- [rank state] under "latest" and "restart": see _latest.lua
    rank = 'digits!', -- the highest rank whose message is known to have been published
    ends = 'number!',
    contested = 'boolean', -- always true, and never read. Without it, a worker of 0.1 deletes this table early
    -- The highest rank published under "restart". outranked.lua tells a running job of a lower rank to stop, unless
    -- its task is paused. A workflow's step is never stopped.
    restarts = 'digits',
    served = 'digits', -- [started rank] the highest rank that has started
    since = 'number', -- from when max_wait is counted: the oldest call that no started run has served
    overdue = 'boolean', -- a call came max_wait or more after `since`, so under "latest" an outranked one may run
    -- While the job is `overdue` and `ordered`: the one outranked message that is to run all the same.
    spared = {rank = 'digits!', ends = 'number!'},
    -- The highest rank that waits for its locks, with its ticket number, its token and its waiter.
    waiting = 'digits', ticket = 'digits', token = 'string', waiter = 'string',
  },
}

-- A ticket: a member of the sorted set line:<record>, whose score is the ticket number. It is a JSON list of
-- the token, the limit, the waiter, the task name and the task id. The last two are '' if there are none. A
-- placeholder has the same shape: see encode_placeholder in _placeholders.lua.
local TICKET = {'string!', 'number!', 'string!', 'string!', 'string!'}

-- An entry of the sorted set order:<record>, which stands for one call: see _call_order.lua. Its score is the
-- call's rank, or else its claim's `number`.
local ORDER_ENTRY = {
  call = 'string!', id = 'string', stamps = {['*'] = 'string'}, -- its message's name, task id and stamps
  is_step = 'boolean',    -- its message is a step of a workflow
  -- [expected by] When its message falls due; once that has arrived, by when it will have asked again. Later
  -- calls stop waiting for it a lease after this time.
  expected = 'number!',
  counts_from = 'number', -- its countdown ends too far ahead, so later calls do not wait for it until this time
  token = 'string', waiter = 'string', -- of the delivery that asked last, so that it can be woken
  waits_since = 'number', -- since when its message has been waiting for earlier calls; absent if it is not
}

-- The other keys:
--   epoch               a hash. `id`: see epoch.lua. `stamp` [last number]: the last fence, rank or ticket
--                       number that was drawn. `sweep`: see claim_sweep.lua
--   job:<task>:all      a record like any other, for the task's pause and for the line behind that pause
--   revoked             a sorted set of revoked task ids and stamps, and of cancelled ones (see _cancelled.lua);
--                       the score is when each expires
--   variants:<record>   a sorted set of the records of that job's variants; the score is when each expires
--   ran:gen:<run name>  a run's marker: DONE, as JSON
--   ran:call:<name>     a message's marker, as JSON with `ends`. It means that the message is over, so a copy
--                       is dropped, unless it has `pending`. Its other fields:
--     pending           the message is not over: it was given back or delivered twice, its copies are blocked,
--                       or it has waited under lock_wait
--     ticket            the ticket number that it had when it was given back
--     waits_since       under lock_wait: when it first had to wait for its locks
--     timed_out         its lock_wait has passed, so it is to fail. This is the position of the lock that it
--                       waited for, or 0 if it waited for its task's pause or for earlier calls
--     timed_out_cause   the cause of that wait, if it had one
--     only_token        lock_wait alone has made this marker, for the delivery with this token, so the marker is no
--                       sign of a copy. Another delivery's request removes the field, and so do
--                       update_pending_marker and finish.lua
--     copied            a copy may still arrive, so the marker is not deleted when the message is acknowledged
--     minder            [deciding token] the delivery that is going to give the message its outcome, or has
--     minded_until      [copies blocked until] until then, every other delivery of the message has to wait.
--                       block_copies.lua and time_out in _lock_wait.lua set these two. keep_outcome.lua sets
--                       only `minder`, with no `pending`

-- Whether a decoded value has a shape, which is a type or a table as above. Fields that the shape does not
-- name are accepted, because a later release may add some.
local function has_shape(value, shape)
  if type(shape) == 'string' then
    local kind, required = string.match(shape, '^(%a+)(!?)$')
    if value == nil then return required == '' end
    if kind == 'digits' then return type(value) == 'string' and string.find(value, '^%d+$') ~= nil end
    if kind == 'number' then return is_storable_number(value) end
    return type(value) == kind
  end
  if type(value) ~= 'table' then return not value end -- Any table may be absent, or false.
  local shape_of_all = shape['*']
  for name in pairs(shape_of_all and value or shape) do
    if shape_of_all and not value[name] then return false end
    if not has_shape(value[name], shape_of_all or shape[name]) then return false end
  end
  return true
end

-- Decodes stored JSON. Raises an error unless it has the shape, and can be encoded again: cjson reads NaN, but a
-- script that then saved the value would fail. Only check.lua and read_records.lua use it.
local function decode_checked(text, shape)
  local value = cjson.decode(text)
  assert(value and has_shape(value, shape) and cjson.encode(value))
  return value
end

-- Returns a record's state, which is nil if it has none, and its permits by token. Raises an error unless
-- all of them are in this format. check.lua and read_records.lua catch that error, and report the key.
local function read_checked_record(key)
  local fields, state, permits = redis.call('HGETALL', key), nil, {}
  for i = 1, #fields, 2 do
    if fields[i] == 'state' then
      state = decode_checked(fields[i + 1], STATE)
    else
      local permit = decode_checked(fields[i + 1], PERMIT)
      local is_valid_held = permit.fence and permit.worker and permit.pid and permit.doubt
      local is_valid_reserved = not permit.fence and permit.waiter
      assert(is_valid_held or is_valid_reserved)
      permits[fields[i]] = permit
    end
  end
  assert(not (state and state.taken) or state.soonest and state.longest)
  -- cjson decodes a JSON list to a table too, so has_shape accepts one where the state needs an object.
  for name, shape in pairs(state and STATE or {}) do
    assert(not (type(shape) == 'table' and state[name] and state[name][1]))
  end
  for limit in pairs(state and state.taken or {}) do assert(tonumber(limit)) end
  return state, permits
end
