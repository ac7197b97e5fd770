-- A record is the Redis hash of one lock or one job. It has the field `state`, and a permit for each token that
-- has reserved or holds it. _format.lua defines their fields. A script opens records, changes them in memory,
-- and saves them at its end. In memory a record is a table of:
--   key, line  the names of the hash and of its line. A script that does not use the line may leave that nil
--   state      the decoded state
--   permits    by token, the permits that were read so far; false for a token that is known to have none
--   changed    the tokens whose permits save_record has to write or delete

-- The records that this script has opened, both by key and as a list in the order of opening. advance_lines_and_save
-- goes through that list.
local opened_records = {}
-- An operator's pause is a permit with the limit 0, which is stored under this token.
local PAUSE_TOKEN = 'pause'

-- The token's permit in the record, or false if it has none. It is read from Redis on first use, unless the
-- state's `taken` shows that the record has no permits at all.
local function permit_of(record, token)
  if record.permits[token] == nil then
    local stored = record.state.taken and redis.call('HGET', record.key, token)
    record.permits[token] = stored and cjson.decode(stored) or false
  end
  return record.permits[token]
end

-- All of the record's permits by token, with this script's changes. A token whose permit was freed, or was
-- looked for and not found, has false. This reads the whole hash, so a job that meets no other does not call it.
local function all_permits(record)
  local fields = redis.call('HGETALL', record.key)
  for i = 1, #fields, 2 do
    if fields[i] ~= 'state' and record.permits[fields[i]] == nil then
      record.permits[fields[i]] = cjson.decode(fields[i + 1])
    end
  end
  return record.permits
end

-- Adds to one of the state's counts. Those are nil in place of 0, so that they are left out of the JSON.
local function add_to_count(count, change)
  count = (count or 0) + change
  return count > 0 and count or nil
end

-- Adds a permit to the state's counts if `change` is 1, or takes it out of them if -1. `taken` counts every
-- permit, by its limit. One that is not held also counts as `kept`, if its holder waits for a later lock, or
-- else as `reserved`.
local function count_permit(state, permit, change)
  local taken, limit = state.taken or {}, tostring(permit.limit)
  taken[limit] = add_to_count(taken[limit], change)
  state.taken = next(taken) and taken
  if permit.kept then
    state.kept = add_to_count(state.kept, change)
  elseif not permit.fence then
    state.reserved = add_to_count(state.reserved, change)
  end
end

-- Gives the token this permit in place of any that it has; with false, frees the token's permit. It keeps the
-- state's counts right, and its bounds on when permits lapse (`soonest` and `longest`). It does not check
-- that there is room, and nothing is written until save_record. A permit that was changed in place may be passed in
-- again, but not if its limit, `kept` or fence changed: the counts would go wrong.
local function set_permit(record, token, permit)
  local state, old = record.state, permit_of(record, token)
  if not (old or permit) then return end
  if old then count_permit(state, old, -1) end
  if not state.taken then state.soonest, state.longest, state.kept, state.reserved = nil, nil, nil, nil end
  if permit then
    count_permit(state, permit, 1)
    state.soonest = math.min(state.soonest or permit.ends, permit.ends)
    state.longest = math.max(state.longest or permit.ends, permit.ends)
  end
  record.permits[token], record.changed[token] = permit, true
end

-- Whether the record has room for one more permit with this limit. Reserved permits count like held ones. The
-- smallest limit applies, among the new permit's and those already taken. That is how a shared lock works: a
-- reader has a huge limit and a writer has 1, so each shuts out the other. A pause has 0, and shuts out all. A
-- permit that the asker has already counts too, so callers test for that first. The line, the rate and the grace
-- period are not looked at.
local function has_room(record, limit)
  local count = 0
  for other_limit, permits in pairs(record.state.taken or {}) do
    count, limit = count + permits, math.min(limit, tonumber(other_limit))
  end
  return count < limit
end

-- Whether an operator has paused the record. Only a pause's permit has the limit 0. A pause of a whole task does
-- not show in its jobs' records, but in the one that open_task_record opens.
local function is_paused(record)
  return (record.state.taken or {})['0'] ~= nil
end

-- Frees the permits that were not renewed in time, and sets `soonest` to the earliest end among the rest.
-- open_record calls this once `soonest` has passed. Redis cannot expire one field of a hash for the scripts,
-- so this is what frees a dead holder's lock. It wakes nobody: the lock passes on when a script next advances the
-- line, usually a waiter's heartbeat.
local function drop_lapsed_permits(record)
  local state = record.state
  state.soonest = state.longest
  for token, permit in pairs(all_permits(record)) do
    if permit.ends <= now then
      set_permit(record, token, false)
    else
      state.soonest = math.min(state.soonest, permit.ends)
    end
  end
end

-- Deletes the record's whole line if its placeholders (`expected`) were written in an earlier epoch. Redis has
-- then come back from a snapshot or a replica, and they may stand for messages that are over by now, which
-- would hold up the line for a lease. No live waiter loses its turn: each asks again when it sees the new
-- epoch, with the ticket number that it had.
local function drop_line_of_past_epoch(record)
  local state = record.state
  if not (record.line and state.expected.epoch) or state.expected.epoch == epoch_start then return end
  redis.call('UNLINK', record.line)
  state.expected, state.waiters, state.gap = nil, nil, nil
end

-- Reads a record's state, and drops what has expired of its permits, its note of placeholders (`expected`) and
-- its rate state (`pace`). A key that does not exist gives an empty record. A script that opens one key twice
-- gets the same table, so that it sees its own changes, with the `line` that it gave first. A job's runs are
-- brought up to date not here, but by prepare_job in _runs.lua.
local function open_record(key, line)
  if opened_records[key] then return opened_records[key] end
  local stored = redis.call('HGET', key, 'state')
  local state = stored and cjson.decode(stored) or {}
  local record = {key = key, line = line, state = state, permits = {}, changed = {}}
  opened_records[key], opened_records[#opened_records + 1] = record, record
  if state.taken and state.soonest <= now then drop_lapsed_permits(record) end
  if state.expected and state.expected.ends <= now then state.expected = nil end
  if state.expected then drop_line_of_past_epoch(record) end
  if state.pace and state.pace.ends <= now then state.pace = nil end
  return record
end

-- Opens the next `count` records in KEYS, and returns them as a list. Each has two keys: its own, and its line's.
local function open_next_records(count)
  local records = {}
  for i = 1, count do
    local key = next_key()
    records[i] = open_record(key, next_key())
  end
  return records
end

-- Opens the record that has the pause of a holder's whole task, job:<task>:all, from the next two of KEYS.
-- Returns nil for a holder that has no task, and so no such keys. Also returns nil if the record does not
-- exist, as it only does from a pause until its line has emptied. So an ordinary job pays for one EXISTS.
local function open_task_record(some_holder)
  if not some_holder.task then return nil end
  local key, line = next_key(), next_key()
  return redis.call('EXISTS', key) == 1 and open_record(key, line) or nil
end

-- The time at which the last part of a record expires: a permit, a waiter's tickets, a run, or one of the
-- state's other tables. It is 0 if there are none. save_record keeps the key until then. So a new part of the state
-- has to be listed here, or the key may be deleted while that part is still needed.
local function last_deadline(state)
  local ends = state.longest or 0
  local function extend_to(part)
    if part then ends = math.max(ends, part.ends or 0) end
  end
  if state.waiters then
    for _, valid_until in pairs(state.waiters) do ends = math.max(ends, valid_until) end
  end
  if state.claims then
    for _, claim in pairs(state.claims) do extend_to(claim) end
  end
  if state.lost then
    for _, lost in pairs(state.lost) do extend_to(lost) end
  end
  extend_to(state.expected)
  extend_to(state.pace)
  extend_to(state.started)
  extend_to(state.recent)
  extend_to(state.newest)
  extend_to(state.ordered)
  extend_to(state.cancelled)
  extend_to(state.failed)
  return ends
end

-- Writes the record's state and its changed permits, and lets the key and its line expire with the last thing
-- in the record. If all of that has expired already, it deletes the key. It does not advance the line: a
-- script that may have made room calls advance_lines_and_save instead.
local function save_record(record)
  local state, ends = record.state, last_deadline(record.state)
  if ends <= now then
    if state.ends then redis.call('DEL', record.key) end -- A state without `ends` was never stored.
    state.ends = nil
    return
  end
  local has_new_deadline = ends ~= state.ends
  state.ends = ends
  redis.call('HSET', record.key, 'state', cjson.encode(state))
  for token in pairs(record.changed) do
    if record.permits[token] then
      redis.call('HSET', record.key, token, cjson.encode(record.permits[token]))
    else
      redis.call('HDEL', record.key, token)
    end
  end
  if has_new_deadline then keep_until(record.key, ends) end
  if record.line and (state.waiters or state.expected) then keep_until(record.line, ends) end
end
