-- Tells whether other callers may rely on the result that is stored under a message's task id. forget() on the
-- result of a call asks this, and deletes the stored result only if they do not. It also leaves the result if Redis
-- cannot answer. It saves nothing.
--   KEYS   the marker of the message's run, the job's record
--   args   message: its name (call), its run name and its task id
--   reply  is_shared: the answer
--include records runs

local run_marker_key = next_key()
local job = prepare_job(open_record(next_key()))
job.run_marker_key = run_marker_key
local run = find_run(job, message.run_name)
local fields = run.fields
-- Followers read the result under the run's task id. A run has followers if it has `shared`. One that has ended
-- was only found because it left a marker, which means that some may come.
local is_read_by_followers = fields.id == message.id and (fields.shared or run.state == 'done')
-- `lent` says that a joined call may read the result. A lost run no longer has it, so any merged call counts.
local is_read_by_joined_calls = fields.lent or run.state == 'lost' and fields.merged
return cjson.encode({is_shared = (is_read_by_followers or is_read_by_joined_calls) and true or false})
