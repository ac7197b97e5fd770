-- The worker's side of _call_order.lua, for deliver.lua and finish.lua: where a job's calls are kept in order, a
-- delivered message waits until the calls before it have had their turn.

-- A message that waits for earlier calls is woken when it becomes the first. As a wake-up can be lost, it also
-- asks again after this many milliseconds for each entry ahead of it, and at least once in a lease.
local POLL_INTERVAL_PER_ENTRY = 5000

-- The order number of this script's message: its rank, or else the rank or `number` in its run's claim. `claim`
-- is nil once the run has started. The result is nil if the message has no number.
local function order_number(claim)
  return message.rank or claim and (claim.rank or claim.number)
end

-- Returns the entry with the lowest order number, and that number as text; nil if the order is empty. It does not
-- test whether that entry is due, revoked or overdue: wait_deadline does.
local function first_order_entry(job)
  local found = redis.call('ZRANGE', job.order_key, 0, 0, 'WITHSCORES')
  if found[1] then return cjson.decode(found[1]), digits(tonumber(found[2])) end
end

-- Removes the entry of this script's message, for finish.lua and for give_up_turn in _lock_wait.lua. It leaves an
-- entry that names another message: a retry or a follower of the same run has the same order number, and may have
-- taken the entry over. The next entry's message is woken not here, but by advance_order.
local function leave_order(job, claim)
  local number = is_ordered(job) and order_number(claim)
  local entry = number and order_entry_at(job, number)
  if entry and entry.call == message.call then remove_order_entry(job, number) end
end

-- The time until which this script's message waits for an earlier entry, whose order number is `number`. That is
-- a lease after the entry's message is `expected`, or after `awaited_since` if that is later. It is 0, for
-- no wait, if the entry is this message's own, is not due soon (`counts_from`), or was revoked.
local function wait_deadline(job, entry, number, awaited_since)
  if entry.call == message.call or now < (entry.counts_from or 0) or is_revoked(job, entry) then return 0 end
  -- A waiting message refreshes its entry each time that it asks. One that has a permit is running, or about to,
  -- and no longer asks. So its entry is refreshed here, or it would be taken for missing.
  if entry.token and permit_of(job.order_record, entry.token) then
    entry.expected = now + message.ttl
    write_order_entry(job, number, entry)
  end
  return math.max(entry.expected, awaited_since) + message.ttl
end

-- Returns the verdict 'wait' if an earlier call is to run before this script's message, whose order number is
-- `number`, and else nil. It removes earlier entries that are not worth waiting for, by wait_deadline. If such a
-- message does arrive later, it gets its entry back here, because this always writes the message's own entry. After
-- 'wait', acquire_in_order in deliver.lua takes the message's permits and tickets away.
--
-- A missing message gets a lease from when a later call began to wait for it. The order's `awaited` keeps that
-- time, since the call that began to wait may be replaced. If each new call counted from its own arrival, steady
-- calls behind a purged message would never run.
local function wait_for_earlier_calls(job, number, request)
  local own, ordered = order_entry_at(job, number), job.order_record.state.ordered
  local waits_since, verdict = own and own.waits_since or now, nil
  for _ = 1, MOST_STEPS do
    local first, first_number = first_order_entry(job)
    local is_first_awaited = first and ordered.awaited and tonumber(first_number) < tonumber(ordered.awaited.below)
    if not is_first_awaited then ordered.awaited = nil end
    if not first or tonumber(first_number) >= tonumber(number) then
      verdict = nil
      break
    end
    local awaited_since = is_first_awaited and math.min(ordered.awaited.since, waits_since) or waits_since
    local left = wait_deadline(job, first, first_number, awaited_since) - now
    local poll_interval = POLL_INTERVAL_PER_ENTRY * redis.call('ZCOUNT', job.order_key, '-inf', '(' .. number)
    -- This verdict also stands if the loop runs out of steps. The message then asks again at once.
    verdict = {kind = 'wait', cause = 'order', lasts = math.max(math.min(left, poll_interval, message.ttl), 1)}
    if left > 0 then
      ordered.awaited = ordered.awaited or {below = number, since = waits_since}
      break
    end
    remove_order_entry(job, first_number)
  end
  write_order_entry(job, number, {call = message.call, id = message.id, stamps = message.stamps,
    is_step = message.is_step, expected = now + message.ttl, token = holder.token, waiter = request.waiter,
    waits_since = verdict and waits_since})
  return verdict
end

-- deliver.lua and finish.lua call this after they may have removed an entry. It wakes the first entry's message,
-- if that is waiting for earlier calls. If no entry is left, or the order has expired, it ends the order.
local function advance_order(job)
  if not (job.order_record and job.order_record.state.ordered) then return end
  local first = is_ordered(job) and first_order_entry(job)
  if not first then
    job.order_record.state.ordered = nil
    redis.call('UNLINK', job.order_key)
  elseif first.waits_since and first.waiter then
    wake(job.order_record, first.token, first.waiter)
  end
end
