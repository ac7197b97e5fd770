-- A message has had an outcome. Ends its run, frees its holder's locks, and wakes who is next.
--   KEYS  as for deliver.lua
--   args  message, outcome; holder and bid, unless the permits are to stay as they are;
--         followable: followers may take this outcome; readable: they can read it from the backend
--include records lines placeholders locks runs call_order awaiting_order

-- For each outcome, the event for its run; and whether the message is over, so that a copy is dropped.
local OUTCOMES = {
  succeeded = {event = 'finish', over = true},
  failed    = {event = 'finish', over = true},
  ignored   = {event = 'finish', over = true},
  void      = {event = 'drop', over = true}, -- it leaves nothing to follow: merged, retried or revoked, say
  withdrawn = {event = 'drop'}, -- the broker may not have it, or has it for another job
  requeued  = {event = 'drop', returns = true}, -- its body has asked for that
  died      = {event = 'die', returns = true}, -- its body was cut off
}
local outcome = OUTCOMES[args.outcome]

local own_marker, run_marker = next_key(), next_key()
local job = open_job()
local state = job.state

local function leave_result(permit)
  if message.interval and args.outcome ~= 'failed' then
    local recent = keep_recent(job, permit, message.interval)
    recent.stored, recent.finished = permit.stored and args.outcome == 'succeeded', true
  end
  if permit.shared or permit.lent or state.recent and state.recent.gen == permit.gen then
    local needed = math.max(now, permit.horizon or 0, state.recent and state.recent.ends or 0)
    leave_marker(run_marker, {id = permit.id, lent = permit.lent, trace = permit.trace, ends = needed + message.memory,
      readable = args.followable and args.readable, succeeded = args.followable and args.outcome == 'succeeded'})
  end
end

write_even_if_full()
local claim = state.claims[message.gen or message.call]
-- A message that returns keeps its place, unless only the claim that is withdrawn below knows its number.
if not outcome.returns or claim and not message.rank then give_up_place(job, claim) end
move_order(job)
withdraw(job, message.gen or message.call, message.call, message.ttl)
if not outcome.returns then give_up_turn(job) end

local run = seated_run(job)
local permit = run and run.facts.call == message.call and (not holder or state.run == holder.token) and run.facts
-- Its body has ended by replacing itself, or died in that. The run ends with the workflow.
local spans = permit and run.state == 'spanning' and (args.outcome == 'ignored' or args.outcome == 'died')
if spans then
  if outcome.over then state.started = nil end
elseif permit then
  move(job, run, outcome.event)
  if state.recent and state.recent.gen == permit.gen then state.recent = nil end
  if run.state == 'done' and permit.gen then leave_result(permit) end
end
if outcome.event ~= 'die' then forget_loss(job, message.call) end

-- The worker may yet die before it acknowledges the message. It deletes this marker once it has.
if outcome.over then
  local copied = permit and permit.copied or redis.call('EXISTS', own_marker) == 1
  leave_marker(own_marker, {copied = copied or nil, ends = now + message.memory})
end

if holder and not spans then
  release(open_own_locks(job), args.bid)
  if state.run == holder.token then state.run = nil end
end
save_all()
index_variant(job)
return ''
