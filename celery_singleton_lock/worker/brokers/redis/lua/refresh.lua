-- Restarts kombu's visibility timeout, at the time ARGV[2], for the messages whose delivery tags are
-- ARGV[3] and on. XX skips a message that has left `unacked` since the caller listed it. ARGV[2] is
-- in seconds of the worker's clock, as kombu's own times are. The worker's lease is not renewed
-- here.
for i = 3, #ARGV do
  redis.call('ZADD', unacked_index, 'XX', ARGV[2], ARGV[i])
end
