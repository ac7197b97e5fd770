-- Rates space the starts of a record's holders. They serve Lock(rate=...), and min_interval under the policies
-- whose calls do not join a finished run. A record's rate state is stored as `pace`.
--
-- A rate has these fields, in microseconds and as text, both where a holder names it and where it is stored:
--   gap    the interval between two starts. A holder that names 0 is exempt: it goes ahead of the line,
--          and its start is not counted
--   lead   the burst time: how long before its due time a start is allowed, which is (burst - 1) * interval
--   slack  how late a start may be without delaying the next one, while there is a line
--
-- The rate state has two due times, because a job can wait for a pool slot between its reservation and its
-- start. `start` is when the next start is due. It is checked at the grant, and is what enforces the rate.
-- `reservation` is when the next reservation is due. It only keeps the line from sending more jobs to the pools
-- than can start.
--
-- Holders can name several rates for one lock. Each rate has its own `start`, and every start counts against
-- all of them. The rate state's own fields have the rate that holds back the next holder the longest, and the
-- line moves by that one alone. The rest are in its list `others`.

-- A `locks` function can name a new rate at each call. So once a lock has this many rates besides the one that its
-- line moves by, register_rates drops those that are earliest in the list, but none that the asking holder names.
-- They are in the rate state's `others`.
local MOST_OTHER_RATES = 16

-- When the record's next start is due, in microseconds, not counting any burst. The record must have a rate state
-- (`pace`). Of several rates, this is the one that the line moves by.
local function next_start(record)
  return tonumber(record.state.pace.start)
end

-- When the record's next reservation is due, in microseconds, not counting any burst. That is never before the
-- next start. Earlier reservations count only while some permit is still reserved or kept, so that those which
-- were given up without a start do not delay the line.
local function next_reservation(record)
  local state = record.state
  local has_reservations = state.reserved or state.kept
  return math.max(next_start(record), has_reservations and state.pace.reservation or 0)
end

-- The milliseconds until the record's rate allows one more start or reservation, given its burst time (`lead`).
-- Returns nil if it does now, or if the record has no rate. `due_time_of` is next_start or next_reservation.
local function time_until(record, due_time_of)
  local rate_state = record.state.pace
  local left = rate_state and due_time_of(record) - rate_state.lead - now_micros
  return left and left > 0 and math.ceil(left / 1000) or nil
end

-- The next due time of a rate, after a start or reservation that was due at `due` happens now. That is one
-- interval (`gap`) after `due`, or after now if that is later. While others wait, a little lateness (`slack`)
-- is forgiven. Otherwise the delay of each wake-up would add up, and the line would move below its rate.
local function next_due_time(record, rate, due)
  local forgiven = record.state.waiters and rate.slack or 0
  return math.max(due, now_micros - forgiven) + rate.gap
end

-- Counts one reservation against the record's rate, if it has one. Call this before set_permit, because
-- next_reservation has to see whether any other permit is reserved. This moves only the time of the next reservation:
-- count_start moves that of the next start.
local function count_reservation(record)
  local rate_state = record.state.pace
  if rate_state then
    rate_state.reservation = digits(next_due_time(record, rate_state, next_reservation(record)))
  end
end

-- Lists the stored rates of a lock. The first is the rate state itself, whose own fields are the rate that the
-- line moves by. The list has the stored tables, not copies, so a change to one is saved.
local function all_rates(rate_state)
  return {rate_state, unpack(rate_state.others or {})}
end

-- The rate in the list that has the same interval (`gap`) and burst time (`lead`) as `wanted`, or nil.
local function find_rate(rates, wanted)
  for _, rate in ipairs(rates) do
    if rate.gap == wanted.gap and rate.lead == wanted.lead then return rate end
  end
end

-- Estimates when the next start is due under a rate that is new to this lock, so that changing a rate does not
-- allow an extra burst. Past starts are not stored, so it works them out from the rates that the lock has. The
-- answer is at least one new interval (`gap`) after the last start, and never makes a holder wait for longer
-- than one new interval from now.
local function estimate_next_start(rate_state, new)
  local last_start, due = now_micros, 0
  for _, rate in ipairs(all_rates(rate_state)) do
    last_start = math.min(last_start, rate.start - rate.gap + rate.slack)
    -- A rate whose due time is n intervals ahead has n recent starts that still count against it. If that rate
    -- is at least as fast as the new one, they count against the new one too.
    if tonumber(rate.gap) <= tonumber(new.gap) and tonumber(rate.start) > now_micros then
      due = math.max(due, now_micros + (rate.start - now_micros) / rate.gap * new.gap)
    end
  end
  return digits(math.min(math.max(due, last_start + new.gap), now_micros + new.lead + new.gap))
end

-- When a stored rate expires, in milliseconds: a lease after its next start is due, or after now if that is later.
local function rate_expiry(rate, lease)
  return math.max(now, math.ceil(rate.start / 1000)) + lease
end

-- Makes sure that the record's rate state (`pace`) exists and has each of the rates that a holder names, and
-- extends their expiry. It also drops other rates that have expired or are too many. It counts no start.
-- _locks.lua calls it each time that a holder with rates asks for the lock.
local function register_rates(record, rates, lease)
  local rate_state = record.state.pace
    or {start = '0', reservation = '0', gap = rates[1].gap, lead = rates[1].lead, slack = rates[1].slack}
  record.state.pace, rate_state.ends = rate_state, rate_expiry(rate_state, lease)
  local has_one_rate = not (rate_state.others or rates[2]) and find_rate(rates, rate_state)
  if has_one_rate then return end

  local others = {}
  for _, other in ipairs(rate_state.others or {}) do
    if other.gap == rate_state.gap and other.lead == rate_state.lead then
      -- This rate is stored twice. A worker of 0.2.0, which does not know `others`, has written it into the rate
      -- state's own fields and counted its starts there. The two counts are added up, and this entry is dropped.
      local counted_there = math.max(rate_state.start - now_micros, 0)
      rate_state.start = digits(math.max(other.start, now_micros) + counted_there)
    elseif other.ends > now or find_rate(rates, other) then
      others[#others + 1] = other
    end
  end
  rate_state.others = others
  for _, rate in ipairs(rates) do
    local stored = find_rate(all_rates(rate_state), rate)
    if not stored then
      stored = {gap = rate.gap, lead = rate.lead, slack = rate.slack, start = estimate_next_start(rate_state, rate)}
      others[#others + 1] = stored
    end
    stored.ends = rate_expiry(stored, lease)
  end
  for i = #others - MOST_OTHER_RATES, 1, -1 do
    if not find_rate(rates, others[i]) then table.remove(others, i) end
  end
  for _, other in ipairs(others) do rate_state.ends = math.max(rate_state.ends, other.ends) end
  rate_state.others = others[1] and others
end

-- Of the lock's stored rates that apply to a holder, the one that allows its start the latest. Those that apply
-- are the `rates` that this holder names, and those that the last holder to start named. One of the latter is
-- ignored if its interval (`gap`) is over a lease, so that a slow rate stops counting once it is taken out of
-- the code.
local function strictest_rate(rate_state, rates, lease)
  local strictest
  for _, rate in ipairs(all_rates(rate_state)) do
    local applies = find_rate(rates, rate) or rate.of_last_start and tonumber(rate.gap) <= 1000 * lease
    local is_stricter = not strictest or rate.start - rate.lead > strictest.start - strictest.lead
    if applies and is_stricter then strictest = rate end
  end
  return strictest
end

-- Makes the line move by the strictest rate for this script's holder, which names `rates`. advance_line reads
-- only the rate state's own fields, so this swaps that rate into them, and the one that was there into
-- `others`. The reservations that are outstanding are carried over, at the new interval (`gap`).
local function use_strictest_rate(record, rates)
  local rate_state = record.state.pace
  local rate = strictest_rate(rate_state, rates, holder.ttl)
  if rate == rate_state then return end
  local reserved_time = math.max(rate_state.reservation - math.max(rate_state.start, now_micros), 0)
  local reservations = reserved_time / rate_state.gap
  for _, name in ipairs({'gap', 'lead', 'slack', 'start', 'of_last_start'}) do
    rate_state[name], rate[name] = rate[name], rate_state[name]
  end
  rate.ends = rate_expiry(rate, holder.ttl)
  rate_state.reservation = digits(math.max(rate_state.start, now_micros) + reservations * rate_state.gap)
end

-- Whether the lock's rates let this script's holder start now. They always do if the lock's last start was this
-- same token's: it is asking again because the reply to its grant was lost, and must not wait for its own start.
local function rates_allow_start(record, rates)
  local rate_state = record.state.pace
  local rate = rate_state.others and strictest_rate(rate_state, rates, holder.ttl) or rate_state
  return rate_state.token == holder.token or rate.start - rate.lead <= now_micros
end

-- Counts this script's holder's start against every rate of the lock, also those that it does not name. `grant`
-- calls this. If the last start was the same token's, the reply to that grant was lost. The start is then not
-- counted twice, but the next one is due no sooner than an interval (`gap`) from now.
local function count_start(record, rates)
  local rate_state = record.state.pace
  local is_repeat = rate_state.token == holder.token
  for _, rate in ipairs(all_rates(rate_state)) do
    local due = is_repeat and math.max(rate.start, now_micros + rate.gap) or next_due_time(record, rate, rate.start)
    -- Holders that name only faster rates are not held back by this one, so they could push its due time ever
    -- further ahead. They may use up its burst (`lead`), but never make its holders wait for over one interval.
    rate.start = digits(math.min(due, now_micros + rate.lead + rate.gap))
    rate.of_last_start = find_rate(rates, rate) and true
  end
  rate_state.token, rate_state.id = holder.token, holder.id
  register_rates(record, rates, holder.ttl)
  if rate_state.others then use_strictest_rate(record, rates) end
end

-- Redis has no timers. So when only the rate holds up a line, the ticket at the front sets a timer in its own
-- process, and asks again then. This notes in `told` which token that is, and for what time. It returns whether
-- the token has to be woken to set its timer: it is a new token, or the time is earlier than it was told.
local function note_rate_timer(record, token)
  local rate_state = record.state.pace
  local due, timer = next_reservation(record) - rate_state.lead, rate_state.told
  rate_state.told = {token = token, due = digits(due)}
  return not timer or timer.token ~= token or due < tonumber(timer.due)
end
