-- Starts the visibility timeout of the tags from ARGV[3] on anew, at the time ARGV[2].
for i = 3, #ARGV do
  redis.call('ZADD', unacked_index, 'XX', ARGV[2], ARGV[i])
end
