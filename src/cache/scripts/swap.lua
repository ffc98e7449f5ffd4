-- Replaces the lease record ARGV[1] with ARGV[2] for ARGV[3] ms, or with nothing. With an ARGV[4], no
-- record at all is replaced too. Replies with the record that is there then.
local seen = redis.call('get', KEYS[1])
if seen ~= ARGV[1] and (seen or not ARGV[4]) then return seen end
if not ARGV[2] then return redis.call('del', KEYS[1]) end
redis.call('set', KEYS[1], ARGV[2], 'px', ARGV[3])
return ARGV[2]
