-- A line is a sorted set of the tickets that wait for one record, lowest number first.
-- A waiter is a process that holds tickets. Its tickets count only while state.waiters names it,
-- so one heartbeat keeps thousands alive, and they all lapse together when it dies.
--
-- A placeholder is a ticket that no waiter holds. It stands for a message whose turn must be kept
-- while it travels, from its call until it is over.
--include pace

-- One script takes at most this many tickets off a line, so that it never holds up the server.
local MOST_STEPS = 500
-- A line stands still while this many reserved permits have not been taken up. Without that, a writer's
-- release would reserve a permit for each of thousands of readers, and every heartbeat would read them all.
local MOST_RESERVED = 100
-- What a placeholder has in place of a waiter: its message has not reached a worker yet, or it has.
local SENT, SEEN = '', '~'
-- A dead worker's messages reach another within a lease and this long.
local RECOVERY = 5000

local function ticket_of(token, limit, waiter, who)
  return cjson.encode({token, limit, waiter, who.task or '', who.id or ''})
end

-- A ticket in the line behind a task's pause. When that ends, there is room for all.
local function paused_ticket(waiter, who)
  return ticket_of(who.token, 1e9, waiter, who)
end

local function leave_task(task, waiter, who)
  if not task then return end
  put(task, who.token, false)
  if waiter then redis.call('ZREM', task.line, paused_ticket(waiter, who)) end
end

-- The token under which a permit is kept for a message that was given back.
local function traveller(name)
  return 'back:' .. name
end

-- Placeholders keep a line, and the tickets in it, when no waiter does.
local function has_line(record)
  return record.state.waiters or record.state.expected
end

-- The '~' sorts it behind its own message's ticket, which has the same number.
local function placeholder_of(name, stage, who)
  return ticket_of('~' .. name, 1, stage, who)
end

-- The first in line as {token, limit, waiter, task, id}, with its `text` and `number`.
local function front_of(record)
  local found = redis.call('ZRANGE', record.line, 0, 0, 'WITHSCORES')
  if not found[1] then return nil end
  local fields = cjson.decode(found[1])
  for i = 1, 5 do -- A damaged ticket must not become a permit.
    assert(i == 2 and is_number(fields[i]) or i ~= 2 and type(fields[i]) == 'string')
  end
  return {token = fields[1], limit = fields[2], waiter = fields[3], task = fields[4], id = fields[5],
    text = found[1], number = tonumber(found[2]), is_placeholder = fields[3] == SENT or fields[3] == SEEN}
end

-- pcall: an ACL may bar the channel. Waiters also look for themselves, so that only costs time.
local function wake(record, token, waiter)
  local prefix = string.sub(KEYS[1], 1, #KEYS[1] - #'epoch')
  redis.pcall('PUBLISH', prefix .. 'wake:' .. waiter, token .. ' ' .. record.key)
end

-- The waiter's tickets count until `ends`.
local function count_on(record, waiter, ends)
  local waiters = record.state.waiters or {}
  waiters[waiter] = math.max(waiters[waiter] or 0, ends)
  record.state.waiters = waiters
end

local function close_line(record)
  local state = record.state
  state.waiters, state.closed, state.gap = nil, nil, nil
  if not state.expected then redis.call('UNLINK', record.line) end
end

-- Reserves each free permit for the next ticket. Nobody passes a ticket that has no room yet, which
-- is what keeps readers from starving a writer.
local function move_line(record)
  local state = record.state
  if not (state.waiters and record.line) then return end
  for waiter, ends in pairs(state.waiters) do
    if ends <= now then state.waiters[waiter] = nil end
  end
  for _ = 1, MOST_STEPS do
    local first = next(state.waiters) and front_of(record)
    if not first then return close_line(record) end
    if first.is_placeholder and state.expected then return end
    local ends = state.waiters[first.waiter] -- nil if its waiter has gone
    if ends then
      if now < (state.closed or 0) or (state.reserved or 0) >= MOST_RESERVED then return end
      if not has_room(record, first.limit) then return end
      if first.number > 0 then -- No pace holds back a ticket that was moved to the front.
        if time_until(record, next_reservation) then
          return tell_front(record, first.token) and wake(record, first.token, first.waiter)
        end
        count_reservation(record)
      end
    end
    redis.call('ZREM', record.line, first.text)
    if ends and not permit_of(record, first.token) then
      put(record, first.token, {limit = first.limit, since = now, ends = ends, waiter = first.waiter,
        task = first.task, id = first.id})
      wake(record, first.token, first.waiter)
    end
  end
end

-- Someone waits in this line. If only placeholders hold it up, they get a lease to arrive, and then
-- lose their places all at once.
local function mind_the_gap(record)
  local state = record.state
  if not state.expected or state.taken or now < (state.closed or 0) then return end
  local first = front_of(record)
  if not (first and first.is_placeholder) then return end
  if not state.gap or state.gap.number ~= digits(first.number) then state.gap = {since = now} end
  for _ = 1, MOST_STEPS do
    state.gap.number = digits(first.number)
    local allowance = state.expected.allowance + (first.waiter == SEEN and RECOVERY or 0)
    if now < state.gap.since + allowance then return end
    redis.call('ZREM', record.line, first.text)
    first = front_of(record)
    if not (first and first.is_placeholder) then break end
  end
  if first and first.is_placeholder then state.gap.number = digits(first.number) else state.gap = nil end
end

local function save_all()
  for _, record in ipairs(opened) do
    move_line(record)
    save(record)
  end
end
