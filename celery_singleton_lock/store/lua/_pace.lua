-- A record's pace spaces the starts of its holders. It has two clocks, as a job can wait for a pool
-- slot between its reservation and its start. `start` is the promise, and is checked at the grant.
-- `reservation` only keeps the line from sending more jobs to the pools than can start.
--
-- A rate, as a holder names it for one of its locks, is in microseconds:
--   gap    between two starts. With 0, the holder is exempt from the pace, and goes ahead of the line
--   lead   how far the clocks may run ahead, which allows a burst
--   slack  how late a start may be without putting off the next, while there is a line
--
-- Several rates can be named for one lock. Each has a `start` of its own, and every start counts against
-- all of them. The pace's own fields have the rate that holds back the front of the line the longest, so
-- the line moves by that one alone. The rest are in `pace.others`.

local micros = clock[1] * 1000000 + clock[2]

-- A `locks` function can name a new rate at each call. Past this many, a pace forgets the oldest.
local MOST_OTHER_RATES = 16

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

-- Where a clock of that rate, which stands at `due`, stands after one more start.
local function one_later(record, rate, due)
  return math.max(due, micros - (record.state.waiters and rate.slack or 0)) + rate.gap
end

-- Call this before the permit is taken.
local function count_reservation(record)
  local pace = record.state.pace
  if pace then pace.reservation = digits(one_later(record, pace, next_reservation(record))) end
end

local function all_rates(pace)
  return {pace, unpack(pace.others or {})}
end

local function find_rate(rates, wanted)
  for _, rate in ipairs(rates) do
    if rate.gap == wanted.gap and rate.lead == wanted.lead then return rate end
  end
end

-- The `start` of a rate that is new to the pace, as far as the other rates tell of the earlier starts.
local function first_start(pace, new)
  local last_start, start = micros, 0
  for _, rate in ipairs(all_rates(pace)) do
    last_start = math.min(last_start, rate.start - rate.gap + rate.slack)
    -- The starts that a faster rate has not yet earned back are not earned back at this one either.
    if tonumber(rate.gap) <= tonumber(new.gap) and tonumber(rate.start) > micros then
      start = math.max(start, micros + (rate.start - micros) / rate.gap * new.gap)
    end
  end
  return digits(math.min(math.max(start, last_start + new.gap), micros + new.lead + new.gap))
end

-- Until when a rate is remembered: for `linger` after it last held anyone back.
local function end_of(rate, linger)
  return math.max(now, math.ceil(rate.start / 1000)) + linger
end

-- Makes sure that the pace counts starts against each of these rates.
local function heed_rates(record, rates, linger)
  local pace = record.state.pace
    or {start = '0', reservation = '0', gap = rates[1].gap, lead = rates[1].lead, slack = rates[1].slack}
  record.state.pace, pace.ends = pace, end_of(pace, linger)
  if not (pace.others or rates[2]) and find_rate(rates, pace) then return end

  local others = {}
  for _, other in ipairs(pace.others or {}) do
    if other.gap == pace.gap and other.lead == pace.lead then
      -- A worker of 0.2.0 has written this rate into the pace's own fields, and has counted its starts there.
      pace.start = digits(math.max(other.start, micros) + math.max(pace.start - micros, 0))
    elseif other.ends > now or find_rate(rates, other) then
      others[#others + 1] = other
    end
  end
  pace.others = others
  for _, rate in ipairs(rates) do
    local known = find_rate(all_rates(pace), rate)
    if not known then
      known = {gap = rate.gap, lead = rate.lead, slack = rate.slack, start = first_start(pace, rate)}
      others[#others + 1] = known
    end
    known.ends = end_of(known, linger)
  end
  for i = #others - MOST_OTHER_RATES, 1, -1 do
    if not find_rate(rates, others[i]) then table.remove(others, i) end
  end
  for _, other in ipairs(others) do pace.ends = math.max(pace.ends, other.ends) end
  pace.others = others[1] and others
end

-- The rate that holds back a holder of these rates the longest. A start also puts off the next by the
-- rates that it named itself, unless their gap is over a lease: a slow rate must not outlast its removal.
local function strictest_rate(pace, rates, lease)
  local strictest
  for _, rate in ipairs(all_rates(pace)) do
    local applies = find_rate(rates, rate) or rate.of_last_start and tonumber(rate.gap) <= 1000 * lease
    if applies and not (strictest and rate.start - rate.lead <= strictest.start - strictest.lead) then strictest = rate end
  end
  return strictest
end

-- Makes the line move by the strictest rate of the holder whose turn is next.
local function pace_for(record, rates, who)
  local pace = record.state.pace
  local rate = strictest_rate(pace, rates, who.ttl)
  if rate == pace then return end
  local reservations = math.max(pace.reservation - math.max(pace.start, micros), 0) / pace.gap
  for _, name in ipairs({'gap', 'lead', 'slack', 'start', 'of_last_start'}) do
    pace[name], rate[name] = rate[name], pace[name]
  end
  rate.ends = end_of(rate, who.ttl)
  pace.reservation = digits(math.max(pace.start, micros) + reservations * pace.gap)
end

-- A holder asks again if the reply to its grant was lost. That start stands, unless another has followed.
local function may_start(record, rates, who)
  local pace = record.state.pace
  local rate = pace.others and strictest_rate(pace, rates, who.ttl) or pace
  return pace.token == who.token or rate.start - rate.lead <= micros
end

local function count_start(record, rates, who)
  local pace = record.state.pace
  for _, rate in ipairs(all_rates(pace)) do
    local start = pace.token == who.token and math.max(rate.start, micros + rate.gap) or one_later(record, rate, rate.start)
    -- Holders that name other rates can use up this one's burst, but cannot run up a debt for it.
    rate.start = digits(math.min(start, micros + rate.lead + rate.gap))
    rate.of_last_start = find_rate(rates, rate) and true
  end
  pace.token, pace.id = who.token, who.id
  heed_rates(record, rates, who.ttl)
  if pace.others then pace_for(record, rates, who) end
end

-- Redis has no timers, so the front of the line sets one. Returns whether it has yet to hear when.
local function tell_front(record, token)
  local pace, due = record.state.pace, next_reservation(record) - record.state.pace.lead
  local is_news = not pace.told or pace.told.token ~= token or due < tonumber(pace.told.due)
  pace.told = {token = token, due = digits(due)}
  return is_news
end
