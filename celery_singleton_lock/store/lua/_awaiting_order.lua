-- The worker's side of _call_order.lua: a delivered message waits for the calls before it.

-- A wake-up can be lost. So a call asks again after this long for each place before it, or after a lease.
local ORDER_PAUSE = 5000

-- The number of the place of the message's run. The claim is that run's, if it has not started.
local function place_number(claim)
  return message.rank or claim and (claim.rank or claim.number)
end

local function first_place(job)
  local found = redis.call('ZRANGE', job.order, 0, 0, 'WITHSCORES')
  if found[1] then return cjson.decode(found[1]), digits(tonumber(found[2])) end
end

-- The message is over. A retry, or another message of its run, may have taken over its place.
local function give_up_place(job, claim)
  local number = is_ordered(job) and place_number(claim)
  local place = number and place_at(job, number)
  if place and place.call == message.call then remove_place(job, number) end
end

-- Until when a call that has waited since then goes on waiting for this earlier place.
local function awaited_until(job, place, number, since)
  if place.call == message.call or now < (place.counts_from or 0) or is_revoked(job, place) then return 0 end
  if place.token and permit_of(job.scope, place.token) then -- It is running, or about to, and so does not ask.
    place.expected = now + message.ttl
    put_place(job, number, place)
  end
  return math.max(place.expected, since) + message.ttl
end

-- A delivered message takes its place. Returns the verdict 'wait' if an earlier call is to run first. Earlier
-- calls whose messages stay away for a lease lose their places, and find them again if they do come.
local function wait_for_earlier_calls(job, number, bid)
  local own = place_at(job, number)
  local since, verdict = own and own.waits_since or now, nil
  for _ = 1, MOST_STEPS do
    local first, its_number = first_place(job)
    if not first or tonumber(its_number) >= tonumber(number) then
      verdict = nil
      break
    end
    local left = awaited_until(job, first, its_number, since) - now
    local pause = ORDER_PAUSE * redis.call('ZCOUNT', job.order, '-inf', '(' .. number)
    verdict = {kind = 'wait', cause = 'order', lasts = math.max(math.min(left, pause, message.ttl), 1)}
    if left > 0 then break end
    remove_place(job, its_number)
  end
  put_place(job, number, {call = message.call, id = message.id, stamps = message.stamps, is_step = message.is_step,
    expected = now + message.ttl, token = holder.token, waiter = bid.waiter, waits_since = verdict and since})
  return verdict
end

-- Wakes the call that has become the first, or ends the order if no place is left.
local function move_order(job)
  if not (job.scope and job.scope.state.ordered) then return end
  local first = is_ordered(job) and first_place(job)
  if not first then
    job.scope.state.ordered = nil
    redis.call('UNLINK', job.order)
  elseif first.waits_since and first.waiter then
    wake(job.scope, first.token, first.waiter)
  end
end
