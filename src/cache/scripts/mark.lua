-- Puts the number ARGV[1] in a fenced key's mark for ARGV[2] ms, and keeps the number before it too.
local last, before = (redis.call('get', KEYS[1]) or ''):match('^1:(%d+):(%d+)')
local mark = '1:' .. ARGV[1] .. ':' .. (last == ARGV[1] and before or last or '0')
return redis.call('set', KEYS[1], mark, 'px', ARGV[2])
