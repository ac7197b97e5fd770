-- Keeps a job's calls in order where the policy merges calls, but these cannot be merged or replaced: variants,
-- which a header keeps apart, and under "latest" the steps of workflows. Otherwise an older call could run after
-- the newest, and leave stale data. ("wait" does not use this file, but _placeholders.lua.)
--
-- The sorted set order:<record> has an entry for each run that has yet to start. Its score, the order number, is
-- the call's rank, or else a number drawn for its claim. A run with a rank keeps its entry until its message is
-- over, as it may retry or be delivered again. A message asks for its locks only when no earlier entry is in its
-- way, and stands in no line until then: see _earlier_calls.lua. _format.lua defines an entry's fields.
--
-- job.order_key is that set. job.order_record is the record that it belongs to: the one that a job's variants
-- share, or else the job's own. The set is used only while that record's state has `ordered`, so a job without
-- variants or steps never touches it.

-- Under "latest", a later call waits for an earlier one whose countdown ends within this many milliseconds. It
-- passes one that is due later than that: a step that is planned for tomorrow must not hold up today's calls. A
-- retry is the exception, and is waited for however long its countdown is.
local LONGEST_AWAITED_COUNTDOWN = 60000
-- Under the other policies, a later call waits only for earlier ones that are due. They count as due this many
-- milliseconds early, because the worker's clock ends a countdown, and it may be ahead of the server's.
local CLOCK_SKEW = 1000

-- Whether the job's calls are being kept in order at present. An order that has expired does not count, nor does
-- one of an earlier epoch, whose calls may have run since.
local function is_ordered(job)
  local ordered = job.order_record and job.order_record.state.ordered
  return ordered and ordered.epoch == epoch_start and now < ordered.ends
end

-- Returns the entry with that order number, and the text that it is stored as; nil if there is none. The entry is a
-- decoded copy, so a change to it is saved only by write_order_entry.
local function order_entry_at(job, number)
  local text = redis.call('ZRANGEBYSCORE', job.order_key, number, number)[1]
  return text and cjson.decode(text), text
end

-- Stores an entry under that order number, in place of any that is there. It keeps the order alive for as long
-- after the entry's message is `expected` as a broker may take to deliver a message again.
local function write_order_entry(job, number, entry)
  local _, old_text = order_entry_at(job, number)
  local text, ordered = cjson.encode(entry), job.order_record.state.ordered
  redis.call('ZADD', job.order_key, number, text)
  if old_text and old_text ~= text then redis.call('ZREM', job.order_key, old_text) end
  ordered.ends = math.max(ordered.ends, entry.expected + message.marker_ttl)
  keep_until(job.order_key, ordered.ends)
end

-- Removes the entry with that order number, whichever message it names. If that is another message than this
-- script's, and it is waiting at a worker, it is woken. A message that was replaced thus ends at once, and whoever
-- waits for its result does not have to wait until it next asks. The next entry's message is not woken here, but by
-- advance_order in _earlier_calls.lua.
local function remove_order_entry(job, number)
  local entry = order_entry_at(job, number)
  if not entry then return end
  redis.call('ZREMRANGEBYSCORE', job.order_key, number, number)
  if entry.waiter and entry.call ~= message.call then wake(job.order_record, entry.token, entry.waiter) end
end

-- Gives a claim its entry in the order, under its rank, or else under a number that is drawn now and stored in
-- the claim. `source` has the task id and the stamps for the entry, and says whether it is a workflow's step. It
-- is the message, or the claim itself for an earlier call whose message this script does not have.
local function add_claim_to_order(job, claim, source)
  claim.number = not claim.rank and (claim.number or next_number()) or nil
  -- Later calls pass the entry until `counts_from`, which is a little before it is due. A retry that has a rank
  -- has no such time: they wait for it however long its countdown is.
  local counts_from
  if not claim.rank then
    counts_from = claim.due - CLOCK_SKEW
  elseif claim.kind ~= 'retry' then
    counts_from = claim.due - LONGEST_AWAITED_COUNTDOWN
  end
  write_order_entry(job, claim.rank or claim.number, {call = claim.call, id = source.id, stamps = source.stamps,
    is_step = source.is_step, expected = claim.due, counts_from = counts_from})
end

-- Returns whether this script's message has to keep to the order of its job's calls. If no order is kept yet, and
-- the message is a variant or a step under "latest", this begins one, with an entry for each of the other claims
-- in job.order_record. The caller adds the message's own entry. `claim` is that of the message's run, or nil.
local function join_or_begin_order(job, claim)
  -- A retry, and a call that chose its own policy, are exempt from min_interval, so they must not wait behind
  -- calls that are not. They keep to the order only under "latest", or if their claim has an order number already.
  local is_exempt = message.is_retry or message.overrides_policy
  if is_exempt and not (message.policy.replaces or claim and claim.number) then return false end
  if is_ordered(job) then return true end
  if not (message.variants_exclude or message.is_step and message.policy.replaces) then return false end
  redis.call('UNLINK', job.order_key) -- Whatever is left in that key belongs to an order that has ended.
  job.order_record.state.ordered = {epoch = epoch_start, ends = now}
  for _, earlier in pairs(job.order_record.state.claims or {}) do
    if earlier.call ~= message.call then add_claim_to_order(job, earlier, earlier) end
  end
  return true
end

-- Removes the entry of a claim that is being dropped, so that later calls do not wait for it. The entry of a
-- workflow's step with a rank stays: a newer call drops the step's claim, but its message runs all the same.
local function remove_claim_from_order(job, claim)
  local number = is_ordered(job) and (claim.rank or claim.number)
  local entry = number and order_entry_at(job, number)
  if entry and not (entry.is_step and claim.rank) then remove_order_entry(job, number) end
end
