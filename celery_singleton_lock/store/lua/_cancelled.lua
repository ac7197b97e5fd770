-- How a worker tells that a message was cancelled. cancel.lua leaves two kinds of note:
--   In the set of revoked ids, a member for each message that Redis knew of, which is CANCELLED and the task id.
--   A running job also gets one with its token, by which the steps of a workflow that it spans are known.
--   In a cancelled job's record, the state's `cancelled`, which says when that was. It ends the earlier calls that
--   Redis did not know of, such as followers, and calls under "wait" that have a countdown.
local CANCELLED = 'cancelled '
-- For how many milliseconds both are kept: 30 days. A member's score is the time of the cancel plus this.
local CANCELLED_FOR = 30 * 24 * 3600 * 1000

-- Whether the set of revoked ids has a message's task id as cancelled, or the token of a job that spans its workflow
-- (`spanned_by`). A caller may use a task id again, so a call that was made after the cancel (`sent_at`) is spared.
-- If the set is damaged, pcall returns an error table, which is no number, and the message runs.
local function is_noted_as_cancelled(revoked_key, some_message)
  local expires = tonumber(redis.pcall('ZSCORE', revoked_key, CANCELLED .. (some_message.id or '')))
  if expires and math.floor((some_message.sent_at or 0) / 1000) <= expires - CANCELLED_FOR then return true end
  for _, token in ipairs(some_message.spanned_by or {}) do
    if tonumber(redis.pcall('ZSCORE', revoked_key, CANCELLED .. token)) then return true end
  end
  return false
end
