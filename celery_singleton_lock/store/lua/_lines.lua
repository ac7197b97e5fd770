-- A line is the sorted set of the tickets that wait for one record, lowest ticket number first.
--
-- In the scripts a waiter is a process that has tickets, not one waiting message as in worker/main. A ticket has no
-- expiry of its own: it is valid until the time that state.waiters has for its waiter. So one heartbeat keeps
-- thousands alive, and all lapse together when the process dies. A lapsed ticket is discarded when it reaches the
-- front.
--
-- A job's line can also have placeholders, which belong to no waiter and never get a permit. Under "wait", one
-- keeps a message's turn from its call until the message is over: see _placeholders.lua.
--include wakeups rates

-- One loop removes at most this many members of a sorted set, so that a script never holds up the server.
-- The next script that runs the same loop goes on from there.
local MOST_STEPS = 500
-- advance_line reserves no more permits while this many are reserved for holders that have yet to start.
-- Otherwise a writer's release would reserve a permit for each of thousands of waiting readers, and every
-- waiter's heartbeat would read them all. Permits that are kept while waiting for a later lock do not count.
-- _LEAST_KEPT in worker/main/backlog.py has to stay above this number.
local MOST_RESERVED = 100
-- What a placeholder has in the field where a ticket has its waiter: SENT from the call until the message
-- first asks for its locks at a worker, and DELIVERED from then on.
local SENT, DELIVERED = '', '~'
-- A dead worker's messages reach another worker within a lease plus this many milliseconds. So a placeholder
-- whose message has been delivered may hold up its line for that much longer than one that was only sent.
local REDELIVERY_TIME = 5000

-- A ticket as it is stored in the line. The same arguments always give the same text, which is how ZREM finds
-- a ticket again. `owner` is a holder, a permit or a message, and supplies the task name and the task id.
local function encode_ticket(token, limit, waiter, owner)
  return cjson.encode({token, limit, waiter, owner.task or '', owner.id or ''})
end

-- A holder's ticket in the line behind its task's pause. Its limit is huge, so that when the pause ends, the
-- task's record has room for all who waited. advance_line still wakes only MOST_RESERVED of them at a time, and
-- more as those ask again and give their permits up.
local function task_pause_ticket(waiter, some_holder)
  return encode_ticket(some_holder.token, 1e9, waiter, some_holder)
end

-- Removes what a holder has in its task's record from waiting out a pause: its ticket, or the permit that was
-- reserved to wake it when the pause ended. `task_record` is nil unless the task is, or just was, paused.
local function leave_task_record(task_record, waiter, some_holder)
  if not task_record then return end
  set_permit(task_record, some_holder.token, false)
  if waiter then redis.call('ZREM', task_record.line, task_pause_ticket(waiter, some_holder)) end
end

-- The token under which save_turns.lua keeps a message's reserved permits while the broker delivers it again.
-- The next delivery has a new random token, so deliver.lua finds them by the message's name.
local function given_back_token(message_name)
  return 'back:' .. message_name
end

-- Whether the record's line is in use: its state names a waiter, or says that there are placeholders
-- (`expected`). With placeholders, the line and any lapsed tickets in it stay even when no waiter is left.
local function has_line(record)
  return record.state.waiters or record.state.expected
end

-- Reads the first member of the record's line without removing it; nil if the line is empty. It does not check
-- that the ticket's waiter is alive. `text` is the member as stored, for ZREM, and `number` is its score.
local function front_of(record)
  local found = redis.call('ZRANGE', record.line, 0, 0, 'WITHSCORES')
  if not found[1] then return nil end
  local fields = cjson.decode(found[1])
  -- A damaged ticket must not be copied into a permit. A failed assert aborts the whole script, and Store.run
  -- then raises BadKey. The second field is the limit, and the others are text.
  for i = 1, 5 do
    assert(i == 2 and is_storable_number(fields[i]) or i ~= 2 and type(fields[i]) == 'string')
  end
  return {token = fields[1], limit = fields[2], waiter = fields[3], task = fields[4], id = fields[5],
    text = found[1], number = tonumber(found[2]), is_placeholder = fields[3] == SENT or fields[3] == DELIVERED}
end

-- Makes all of a waiter's tickets in this line valid until at least `ends`. Call it with each ticket that is
-- added, or advance_line would discard that ticket. The waiter's heartbeat, renew_tickets.lua, does not call
-- this: it sets the time itself, as it may have to shorten it.
local function register_waiter(record, waiter, ends)
  local waiters = record.state.waiters or {}
  waiters[waiter] = math.max(waiters[waiter] or 0, ends)
  record.state.waiters = waiters
end

-- advance_line calls this when the line is empty or no waiter is alive. It clears the state's fields about
-- waiting, and deletes the line with its lapsed tickets, unless the line has placeholders (`expected`).
local function clear_line(record)
  local state = record.state
  state.waiters, state.closed, state.gap = nil, nil, nil
  if not state.expected then redis.call('UNLINK', record.line) end
end

-- Hands the record's free permits to the front of its line: it removes each ticket in turn, reserves a permit for it
-- and wakes its waiter. It discards the tickets of dead waiters on the way. It stops at a placeholder, or at the
-- first ticket that cannot have a permit yet, for lack of room, a rate, a grace period or MOST_RESERVED. Nobody
-- passes that ticket, which is what keeps readers from starving a writer. It does nothing for a record with no
-- waiter, or one that was opened without its line, and saves nothing.
local function advance_line(record)
  local state = record.state
  if not (state.waiters and record.line) then return end
  for waiter, valid_until in pairs(state.waiters) do
    if valid_until <= now then state.waiters[waiter] = nil end
  end
  for _ = 1, MOST_STEPS do
    local first = next(state.waiters) and front_of(record)
    if not first then return clear_line(record) end
    -- Once the state's note of placeholders (`expected`) has expired, they are discarded like lapsed tickets.
    if first.is_placeholder and state.expected then return end
    local valid_until = state.waiters[first.waiter] -- This is nil if the ticket has lapsed.
    if valid_until then
      local is_in_grace_period = now < (state.closed or 0)
      if is_in_grace_period or (state.reserved or 0) >= MOST_RESERVED then return end
      if not has_room(record, first.limit) then return end
      -- A negative number marks a ticket that _locks.lua has moved to the front. No rate holds that one back.
      if first.number > 0 then
        if time_until(record, next_reservation) then
          -- It is too early for the rate. The ticket is woken without a permit, so that it asks, learns how
          -- long it has to wait, and sets a timer.
          return note_rate_timer(record, first.token) and wake(record, first.token, first.waiter)
        end
        count_reservation(record)
      end
    end
    redis.call('ZREM', record.line, first.text)
    if valid_until and not permit_of(record, first.token) then
      set_permit(record, first.token, {limit = first.limit, since = now, ends = valid_until,
        waiter = first.waiter, task = first.task, id = first.id})
      wake(record, first.token, first.waiter)
    end
  end
end

-- Removes placeholders whose messages do not arrive, so that a purged message cannot block a line for ever.
-- It is called when a ticket joins the line and by its waiter's heartbeat, so only while someone waits. A worker's
-- heartbeat skips it unless that worker has been fetching messages. When this function finds the lock free and a
-- placeholder at the front, it starts a timer, which is the state's `gap`. Once the timeout (`allowance`) has
-- passed, it removes that placeholder and those directly behind it. They share the one timer, so a thousand purged
-- messages cost one timeout. The caller then has to advance the line. A message that comes after all still runs,
-- out of its turn.
local function expire_placeholders(record)
  local state = record.state
  local is_in_grace_period = state.closed and now < state.closed
  if not state.expected or state.taken or is_in_grace_period then return end
  local first = front_of(record)
  if not (first and first.is_placeholder) then return end
  if not state.gap or state.gap.number ~= digits(first.number) then state.gap = {since = now} end
  for _ = 1, MOST_STEPS do
    state.gap.number = digits(first.number)
    local timeout = state.expected.allowance + (first.waiter == DELIVERED and REDELIVERY_TIME or 0)
    if now < state.gap.since + timeout then return end
    redis.call('ZREM', record.line, first.text)
    first = front_of(record)
    if not (first and first.is_placeholder) then break end
  end
  if first and first.is_placeholder then state.gap.number = digits(first.number) else state.gap = nil end
end

-- The last step of every script that can free a permit. For each record that the script has opened, it hands
-- free permits to the line, and then writes the record. A record that was opened without its line's key is only
-- written.
local function advance_lines_and_save()
  for _, record in ipairs(opened_records) do
    advance_line(record)
    save_record(record)
  end
end
