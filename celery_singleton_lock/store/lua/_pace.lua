-- A record's pace spaces the starts of its holders. It has two clocks, as a job can wait for a pool
-- slot between its reservation and its start. `start` is the promise, and is checked at the grant.
-- `reservation` only keeps the line from sending more jobs to the pools than can start.
--
-- A rate, as a holder names it for one of its locks, is in microseconds:
--   gap    between two starts. With 0, the holder is exempt from the pace, and goes ahead of the line
--   lead   how far the clocks may run ahead, which allows a burst
--   slack  how late a start may be without putting off the next, while there is a line

local micros = clock[1] * 1000000 + clock[2]

local function next_start(record)
  return tonumber(record.state.pace.start)
end

-- A reservation that was given up costs the line nothing, once no other is left.
local function next_reservation(record)
  local state = record.state
  return math.max(next_start(record), (state.reserved or state.kept) and state.pace.reservation or 0)
end

-- The milliseconds until that clock allows one more; nil if it does now.
local function time_until(record, next_one)
  local pace = record.state.pace
  local left = pace and next_one(record) - pace.lead - micros
  return left and left > 0 and math.ceil(left / 1000) or nil
end

local function one_later(record, next_one)
  local pace = record.state.pace
  return digits(math.max(next_one(record), micros - (record.state.waiters and pace.slack or 0)) + pace.gap)
end

-- Call this before the seat is taken.
local function count_reservation(record)
  if record.state.pace then record.state.pace.reservation = one_later(record, next_reservation) end
end

-- The pace takes the rate of whoever asks, and lasts for `linger` after it last held anyone back.
local function heed_rate(record, rate, linger)
  local pace = record.state.pace or {start = '0', reservation = '0'}
  if pace.gap and tonumber(rate.gap) < tonumber(pace.gap) then -- What is left to wait shrinks with the gap.
    for _, name in ipairs({'start', 'reservation'}) do
      if tonumber(pace[name]) > micros then pace[name] = digits(micros + (pace[name] - micros) * rate.gap / pace.gap) end
    end
  end
  pace.gap, pace.lead, pace.slack = rate.gap, rate.lead, rate.slack
  pace.ends = math.max(now, math.ceil(pace.start / 1000)) + linger
  record.state.pace = pace
end

-- A holder asks again if the reply to its grant was lost. That start stands, unless another has followed.
local function may_start(record, who)
  return record.state.pace.token == who.token or not time_until(record, next_start)
end

local function count_start(record, rate, who)
  local pace = record.state.pace
  local repeated = pace.token == who.token and digits(math.max(pace.start, micros + pace.gap))
  pace.start, pace.token, pace.id = repeated or one_later(record, next_start), who.token, who.id
  heed_rate(record, rate, who.ttl)
end

-- Redis has no timers, so the front of the line sets one. Returns whether it has yet to hear when.
local function tell_front(record, token)
  local pace, due = record.state.pace, next_reservation(record) - record.state.pace.lead
  local is_news = not pace.told or pace.told.token ~= token or due < tonumber(pace.told.due)
  pace.told = {token = token, due = digits(due)}
  return is_news
end
