-- A line is a sorted set of the tickets that wait for one record, first in line first.
-- A waiter is a process that holds tickets. Its tickets count only while state.waiters names it,
-- so one heartbeat keeps thousands alive, and they all lapse together when it dies.

local function ticket_of(token, limit, who)
  return cjson.encode({token, limit, who.waiter, who.task or '', who.id or ''})
end

-- pcall: an ACL may bar the channel. Waiters also look for themselves, so that only costs time.
local function wake(record, token, waiter)
  local channel = string.sub(KEYS[1], 1, -#'epoch' - 1) .. 'wake:' .. waiter
  redis.pcall('PUBLISH', channel, token .. ' ' .. record.key)
end

local function count_on(record, waiter, ends)
  local waiters = record.state.waiters or {}
  waiters[waiter] = math.max(waiters[waiter] or 0, ends)
  record.state.waiters = waiters
end

-- Reserves each free seat for the next ticket. Nobody passes a ticket that has no room yet, which
-- is what keeps readers from starving a writer.
local function call_next(record)
  local state = record.state
  if not state.waiters then return end
  for waiter, ends in pairs(state.waiters) do
    if ends <= now then state.waiters[waiter] = nil end
  end
  for _ = 1, 2000 do -- bounds the time spent on dead waiters' tickets; the next script goes on
    local first = next(state.waiters) and redis.call('ZRANGE', record.line, 0, 0)[1]
    if not first then
      state.waiters, state.closed = nil, nil
      redis.call('UNLINK', record.line)
      return
    end
    local ticket = cjson.decode(first)
    local token, limit, waiter = ticket[1], ticket[2], ticket[3]
    local ends = state.waiters[waiter]
    if ends and (now < (state.closed or 0) or not has_room(record, limit)) then return end
    redis.call('ZREM', record.line, first)
    if ends and not seat_of(record, token) then
      put(record, token, {limit = limit, since = now, ends = ends, waiter = waiter,
        task = ticket[4], id = ticket[5]})
      wake(record, token, waiter)
    end
  end
end

local function save_all()
  for _, record in pairs(opened) do
    call_next(record)
    save(record)
  end
end
